// Implements TVM's DeviceAPI for OpenCL: memory, copies and attributes. A tensor's `data` is its cl_mem.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>
#include <tvm/runtime/device_api.h>

// The wheel lacks a header that tensor.h includes, and timer.h needs nothing from it.
#define TVM_RUNTIME_TENSOR_H_
#include <tvm/runtime/timer.h>

#include <algorithm>
#include <chrono>

#include "runtime.h"

namespace acl {
namespace {

namespace ffi = tvm::ffi;
namespace runtime = tvm::runtime;

constexpr uint32_t kBlocking = 1;  // the caller may free or read its memory as soon as we return

thread_local int current_device = 0;

void Finish(int device) { Check(cl().Finish(CurrentQueue(DeviceAt(device))), "waiting for the device"); }

class DeviceApi final : public runtime::DeviceAPI {
 public:
  void SetDevice(DLDevice where) final { current_device = where.device_id; }

  void GetAttr(DLDevice where, runtime::DeviceAttrKind kind, ffi::Any* answer) final {
    if (kind == runtime::kExist) {
      *answer = static_cast<int>(static_cast<size_t>(where.device_id) < Devices().size());
      return;
    }
    Device& device = DeviceAt(where.device_id);
    switch (kind) {
      case runtime::kMaxThreadsPerBlock:  // our work-groups lie along the first axis
        *answer = static_cast<int64_t>(std::min(device.Ask<size_t>(kMaxWorkGroupSize), device.AxisLimits()[0]));
        break;
      case runtime::kWarpSize: *answer = 1; break;
      case runtime::kMaxSharedMemoryPerBlock: *answer = device.Ask<int64_t>(kLocalMemory); break;
      case runtime::kDeviceName: *answer = device.Text(kDeviceName); break;
      case runtime::kMultiProcessorCount: *answer = device.Ask<int32_t>(kComputeUnits); break;
      case runtime::kDriverVersion: *answer = device.Text(kDriverVersion); break;
      case runtime::kTotalGlobalMemory: *answer = device.Ask<int64_t>(kGlobalMemory); break;
      default: break;
    }
  }

  void* AllocDataSpace(DLDevice where, size_t bytes, size_t, DLDataType) final {
    Status status;
    Device& device = DeviceAt(where.device_id);
    // Only memory that the driver allocates for the host is mapped without a copy.
    uint64_t flags = kReadWrite | (device.SharesHostMemory() ? kAllocHostPointer : 0);
    // OpenCL has no empty buffers.
    Handle buffer = cl().CreateBuffer(device.context(), flags, bytes ? bytes : 1, nullptr, &status);
    Check(status, "allocating " + std::to_string(bytes) + " bytes");
    return buffer;
  }

  // The driver keeps a buffer until the commands that use it are done.
  void FreeDataSpace(DLDevice, void* buffer) final {
    if (IsForkedChild()) return;
    ReleaseImages(buffer);
    cl().ReleaseMemObject(buffer);
  }

  void StreamSync(DLDevice where, TVMStreamHandle) final { Finish(where.device_id); }

 protected:
  void CopyDataFromTo(const void* source, size_t source_offset, void* target, size_t target_offset, size_t bytes,
                      DLDevice from, DLDevice to, DLDataType, TVMStreamHandle) final {
    if (bytes == 0 || (source == target && source_offset == target_offset)) return;
    Handle buffer = const_cast<void*>(source);
    Handle queue = CurrentQueue(DeviceAt((from.device_type == kDLOpenCL ? from : to).device_id));
    if (to.device_type == kDLOpenCL) MarkWritten(target);
    if (from.device_type != kDLOpenCL) {
      const char* host = static_cast<const char*>(source) + source_offset;
      Check(cl().EnqueueWriteBuffer(queue, target, kBlocking, target_offset, bytes, host, 0, nullptr, nullptr),
            "uploading");
    } else if (to.device_type != kDLOpenCL) {
      char* host = static_cast<char*>(target) + target_offset;
      Check(cl().EnqueueReadBuffer(queue, buffer, kBlocking, source_offset, bytes, host, 0, nullptr, nullptr),
            "downloading");
    } else {
      Check(cl().EnqueueCopyBuffer(queue, buffer, target, source_offset, target_offset, bytes, 0, nullptr, nullptr),
            "copying");
    }
  }
};

// Measures wall time, and synchronises the device at the start and at the end.
class Timer final : public runtime::TimerNode {
 public:
  explicit Timer(int device) : device_(device) {}
  void Start() final { start_ = WhenIdle(); }
  void Stop() final { stop_ = WhenIdle(); }
  int64_t SyncAndGetElapsedNanos() final { return std::chrono::nanoseconds(stop_ - start_).count(); }
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("acl.opencl.Timer", Timer, runtime::TimerNode);

 private:
  std::chrono::steady_clock::time_point WhenIdle() const {
    Finish(device_);
    return std::chrono::steady_clock::now();
  }
  int device_;
  std::chrono::steady_clock::time_point start_, stop_;
};

// Maps a tensor into the host's memory, for as long as the CPU tensor that it allocates lives.
struct Mapping {
  ffi::Tensor source;
  uint64_t flags;
  Handle queue = nullptr;

  void AllocData(DLTensor* view) {
    Status status;
    queue = CurrentQueue(DeviceAt(source.device().device_id));
    MarkWritten(source.data_ptr());
    view->data = cl().EnqueueMapBuffer(queue, source.data_ptr(), kBlocking, flags, source.byte_offset(),
                                       ffi::GetDataSize(*view), 0, nullptr, nullptr, &status);
    Check(status, "mapping a tensor");
  }

  // A destructor calls it, so a failure shows only in the next command on the buffer.
  void FreeData(DLTensor* view) {
    if (IsForkedChild()) return;
    // On the queue of the kernels, which may be given the buffer next.
    Handle kernels = DeviceAt(source.device().device_id).queue();
    cl().EnqueueUnmapMemObject(flags == kMapInvalidate ? queue : kernels, source.data_ptr(), view->data, 0, nullptr,
                               nullptr);
  }
};

// With `discards`, the tensor's contents are undefined until the host has written them. It must not be empty.
ffi::Tensor Map(const ffi::Tensor& tensor, bool discards) {
  Mapping mapping{tensor, discards ? kMapInvalidate : kMapRead | kMapWrite};
  return ffi::Tensor::FromNDAlloc(mapping, tensor.shape(), tensor.dtype(), DLDevice{kDLCPU, 0});
}

// Host memory that the driver has pinned: a buffer that stays mapped, and that no kernel uses.
struct Pinning {
  Device& device;
  Handle buffer = nullptr;

  void AllocData(DLTensor* view) {
    Status status;
    size_t bytes = ffi::GetDataSize(*view);
    buffer = cl().CreateBuffer(device.context(), kReadWrite | kAllocHostPointer, bytes, nullptr, &status);
    Check(status, "pinning " + std::to_string(bytes) + " bytes");
    view->data = cl().EnqueueMapBuffer(device.queue(), buffer, kBlocking, kMapRead | kMapWrite, 0, bytes, 0, nullptr,
                                       nullptr, &status);
    if (status != 0) cl().ReleaseMemObject(buffer);
    Check(status, "pinning " + std::to_string(bytes) + " bytes");
  }

  void FreeData(DLTensor* view) {
    if (IsForkedChild()) return;
    cl().EnqueueUnmapMemObject(device.queue(), buffer, view->data, 0, nullptr, nullptr);
    cl().ReleaseMemObject(buffer);
  }
};

ffi::Tensor Pinned(int device, int64_t bytes) {
  return ffi::Tensor::FromNDAlloc(Pinning{DeviceAt(device)}, ffi::Shape({bytes}), DLDataType{kDLUInt, 8, 1},
                                  DLDevice{kDLCPU, 0});
}

// Returns what TVM's attributes lack: each device's platform, kind, capability and vendor, and whether it has
// float64, half arithmetic, images and the host's memory.
ffi::Array<ffi::Array<ffi::String>> ListDevices() {
  ffi::Array<ffi::Array<ffi::String>> rows;
  for (const auto& device : Devices()) {
    auto type = device->Ask<uint64_t>(kDeviceType);
    const char* kind = type & kTypeGpu ? "GPU" : type & kTypeCpu ? "CPU" : "accelerator";
    rows.push_back({device->PlatformName(), kind, std::to_string(device->Capability()), device->Text(kVendor),
                    std::to_string(device->HasFloat64()), std::to_string(device->HasExtension("cl_khr_fp16")),
                    std::to_string(device->HasImages()), std::to_string(device->SharesHostMemory())});
  }
  return rows;
}

}  // namespace

int CurrentDevice() { return current_device; }

void RegisterDeviceApi() {
  ffi::reflection::GlobalDef()
      .def("device_api.opencl",
           []() -> void* {
             static runtime::DeviceAPI* api = new DeviceApi;
             return api;
           })
      .def("runtime.timer.opencl",
           [](DLDevice where) { return runtime::Timer(ffi::make_object<Timer>(where.device_id)); })
      .def("acl.opencl.map", Map)
      .def("acl.opencl.pinned", Pinned)
      .def("acl.opencl.devices", ListDevices);
}

}  // namespace acl

extern "C" __attribute__((visibility("default"))) const char* acl_built_for() { return ACL_BUILT_FOR; }

// Does not touch the driver, so that a process may still fork afterwards.
extern "C" __attribute__((visibility("default"))) void acl_register(const char* cache_folder) {
  acl::Program::cache_folder = cache_folder;
  acl::RegisterDeviceApi();
  acl::RegisterModule();
}
