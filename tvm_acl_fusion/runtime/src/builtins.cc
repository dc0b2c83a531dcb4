// What models with dynamic shapes need of the runtime: an allocator for sizes that keep changing, and calls of host
// kernels on a GPU's tensors.
#include <pthread.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>

// The wheel lacks a header that tensor.h includes, and memory_manager.h needs only two of its names.
#define TVM_RUNTIME_TENSOR_H_
namespace tvm::runtime {
class Tensor;
}
template <>
struct std::hash<DLDevice> {
  size_t operator()(const DLDevice&) const noexcept;
};
#include <tvm/runtime/memory/memory_manager.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

namespace acl {
namespace {

namespace ffi = tvm::ffi;
namespace memory = tvm::runtime::memory;
using tvm::runtime::DeviceAPI;

constexpr auto kBestFit = static_cast<memory::AllocatorType>(memory::kPooled + 1);
constexpr size_t kAlignment = 64;
constexpr size_t kMostSlack = 4;  // a block serves requests down to this fraction of its size
constexpr DLDevice kHost{kDLCPU, 0};

// TVM's pool keeps a block for every size that it has ever seen. This one serves a request from the smallest free block
// that fits, and replaces a smaller block when none does. So it holds about what the largest run needs.
class BestFitAllocator final : public memory::Allocator {
 public:
  BestFitAllocator() : Allocator(kBestFit) {}
  using Allocator::Alloc;

  memory::Buffer Alloc(DLDevice device, size_t bytes, size_t, DLDataType type) final {
    bytes = RoundUp(bytes);
    std::lock_guard lock(mutex_);
    auto fit = free_.lower_bound(bytes);
    if (fit != free_.end() && fit->first / kMostSlack <= bytes) {
      auto latest = std::prev(free_.upper_bound(fit->first));  // the likeliest to be in cache
      return free_.extract(latest).mapped();
    }
    if (fit != free_.begin() && std::prev(fit)->first >= bytes / kMostSlack) Release(free_.extract(--fit).mapped());
    void* data = DeviceAPI::Get(device)->AllocDataSpace(device, bytes, kAlignment, type);
    used_ += bytes;
    return {data, bytes, device, kBestFit};
  }

  void Free(const memory::Buffer& buffer) final {
    std::lock_guard lock(mutex_);
    free_.emplace(buffer.size, buffer);
  }

  void Clear() final {
    std::lock_guard lock(mutex_);
    for (auto& [size, buffer] : free_) Release(buffer);
    free_.clear();
  }

  size_t UsedMemory() const final { return used_; }

 private:
  // To one of eight sizes between powers of two, so that slowly growing inputs do not reallocate in every run.
  static size_t RoundUp(size_t bytes) {
    size_t step = kAlignment;
    while (step * 16 <= bytes) step *= 2;
    return std::max((bytes + step - 1) / step * step, step);
  }

  void Release(const memory::Buffer& buffer) {
    DeviceAPI::Get(buffer.device)->FreeDataSpace(buffer.device, buffer.data);
    used_ -= buffer.size;
  }

  static inline std::mutex mutex_;
  friend void GuardForks();
  std::multimap<size_t, memory::Buffer> free_;
  size_t used_ = 0;
};

// Any thread may drop an output at any time, and a child must not inherit the lock while that holds it.
void GuardForks() {
  auto unlock = [] { BestFitAllocator::mutex_.unlock(); };
  pthread_atfork([] { BestFitAllocator::mutex_.lock(); }, unlock, unlock);
}

// Takes a host kernel, its number of inputs, and then its inputs and outputs, which are on a device.
void CallOnHost(ffi::PackedArgs args, ffi::Any*) {
  auto kernel = args[0].cast<ffi::Function>();
  size_t inputs = args[1].cast<int64_t>(), count = args.size() - 2;
  std::vector<std::unique_ptr<uint64_t[]>> storage;
  std::vector<DLTensor> copies(count);
  std::vector<ffi::AnyView> operands(count);
  auto copy = [&](size_t i) {
    DLTensor* own = args[i + 2].cast<DLTensor*>();
    DeviceAPI::Get(own->device)->CopyDataFromTo(i < inputs ? own : &copies[i], i < inputs ? &copies[i] : own, nullptr);
  };
  for (size_t i = 0; i < count; ++i) {
    copies[i] = *args[i + 2].cast<DLTensor*>();
    copies[i].data = storage.emplace_back(new uint64_t[ffi::GetDataSize(copies[i]) / sizeof(uint64_t) + 1]).get();
    copies[i].device = kHost;
    copies[i].byte_offset = 0;
    operands[i] = &copies[i];
    if (i < inputs) copy(i);
  }
  ffi::Any nothing;
  kernel.CallPacked(operands.data(), count, &nothing);
  for (size_t i = inputs; i < count; ++i) copy(i);
}

}  // namespace
}  // namespace acl

// Returns the number by which a VM asks for our allocator.
extern "C" __attribute__((visibility("default"))) int acl_register_builtins() {
  auto make = [](DLDevice, int type) -> void* { return type == acl::kBestFit ? new acl::BestFitAllocator : nullptr; };
  tvm::ffi::reflection::GlobalDef()
      .def("DeviceAllocator.", make)  // TVM's name for the CPU here is empty
      .def("DeviceAllocator.opencl", make)
      .def_packed("acl.call_on_host", acl::CallOnHost);
  acl::GuardForks();
  return acl::kBestFit;
}
