#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <tvm/ffi/error.h>

#include <algorithm>
#include <cstdlib>
#include <map>

namespace acl {
namespace {

bool forked = false;

const Driver* OpenDriver() {
  // What the process has already comes first: tools such as Oclgrind preload themselves as the driver.
  void* library = dlopen(dlsym(RTLD_DEFAULT, "clGetPlatformIDs") ? nullptr : "libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) library = dlopen("libOpenCL.so", RTLD_NOW | RTLD_LOCAL);  // some boards have only this name
  if (!library) return nullptr;
  static Driver driver;
#define ACL_FIND(Result, name, ...)                                                  \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, "cl" #name)); \
  if (!driver.name) TVM_FFI_THROW(RuntimeError) << "OpenCL: the driver lacks cl" #name;
  ACL_OPENCL_FUNCTIONS(ACL_FIND)
#undef ACL_FIND
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return &driver;
}

const Driver* DriverIfAny() {
  static const Driver* driver = OpenDriver();
  if (forked) {
    TVM_FFI_THROW(RuntimeError) << "OpenCL: a driver cannot be used in a process forked after its first use; "
                                   "start processes with the spawn method";
  }
  return driver;
}

// A platform that cannot list its devices has none for us; the others may still work.
template <typename Query>
std::vector<Handle> List(Query query) {
  uint32_t count = 0;
  if (query(0, nullptr, &count) != 0 || count == 0) return {};
  std::vector<Handle> handles(count);
  Check(query(count, handles.data(), nullptr), "listing devices");
  return handles;
}

// Khronos's loader cuts this list at its first colon, in place, which would hide drivers from child processes.
std::vector<Handle> Platforms() {
  char* drivers = std::getenv("OCL_ICD_FILENAMES");
  std::string whole = drivers ? drivers : "";
  std::vector<Handle> platforms = List(cl().GetPlatformIDs);
  std::copy(whole.begin(), whole.end(), drivers);
  return platforms;
}

std::vector<std::unique_ptr<Device>> FindDevices() {
  std::vector<std::unique_ptr<Device>> devices;
  if (!DriverIfAny()) return devices;
  for (Handle platform : Platforms()) {
    auto query = [&](uint32_t n, Handle* ids, uint32_t* count) {
      return cl().GetDeviceIDs(platform, kTypeAll, n, ids, count);
    };
    for (Handle id : List(query)) {
      auto device = std::make_unique<Device>(platform, id);
      bool is_usable = device->Ask<uint32_t>(kAvailable) && device->Ask<uint32_t>(kCompilerAvailable);
      if (is_usable) devices.push_back(std::move(device));
    }
  }
  auto rank = [](const std::unique_ptr<Device>& device) {
    auto type = device->Ask<uint64_t>(kDeviceType);
    return type & kTypeGpu ? 0 : type & kTypeCpu ? 2 : 1;
  };
  std::stable_sort(devices.begin(), devices.end(), [&](auto& a, auto& b) { return rank(a) < rank(b); });
  return devices;
}

}  // namespace

const Driver& cl() {
  const Driver* driver = DriverIfAny();
  if (!driver) TVM_FFI_THROW(RuntimeError) << "OpenCL: no driver is installed (libOpenCL.so.1 was not found)";
  return *driver;
}

bool IsForkedChild() { return forked; }

void Check(Status status, const std::string& doing) {
  if (status == 0) return;
  static const std::map<Status, const char*> meanings = {
      {-2, "CL_DEVICE_NOT_AVAILABLE"},
      {-3, "CL_COMPILER_NOT_AVAILABLE"},
      {-4, "CL_MEM_OBJECT_ALLOCATION_FAILURE: the device is out of memory"},
      {-5, "CL_OUT_OF_RESOURCES: the device is out of registers, local memory or memory"},
      {-6, "CL_OUT_OF_HOST_MEMORY"},
      {-8, "CL_MEM_COPY_OVERLAP"},
      {-11, "CL_BUILD_PROGRAM_FAILURE"},
      {-14, "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST: an earlier kernel failed"},
      {-30, "CL_INVALID_VALUE"},
      {-34, "CL_INVALID_CONTEXT: a tensor is on another device"},
      {-36, "CL_INVALID_COMMAND_QUEUE: an earlier kernel may have crashed"},
      {-38, "CL_INVALID_MEM_OBJECT"},
      {-45, "CL_INVALID_PROGRAM_EXECUTABLE"},
      {-46, "CL_INVALID_KERNEL_NAME"},
      {-51, "CL_INVALID_ARG_SIZE"},
      {-52, "CL_INVALID_KERNEL_ARGS"},
      {-54, "CL_INVALID_WORK_GROUP_SIZE"},
      {-55, "CL_INVALID_WORK_ITEM_SIZE"},
      {-61, "CL_INVALID_BUFFER_SIZE: the tensor is larger than the device allows"},
      {-63, "CL_INVALID_GLOBAL_WORK_SIZE"},
  };
  auto meaning = meanings.find(status);
  TVM_FFI_THROW(RuntimeError) << "OpenCL: error " << status
                              << (meaning == meanings.end() ? "" : std::string(" (") + meaning->second + ")")
                              << " while " << doing;
}

std::string Device::Text(uint32_t what) const {
  return ReadText([&](size_t n, void* text, size_t* size) { return cl().GetDeviceInfo(id, what, n, text, size); });
}

std::string Device::PlatformName() const {
  return ReadText(
      [&](size_t n, void* text, size_t* size) { return cl().GetPlatformInfo(platform, kPlatformName, n, text, size); });
}

Sizes Device::AxisLimits() const {
  std::vector<size_t> limits(std::max<uint32_t>(Ask<uint32_t>(kMaxItemAxes), 3), 1);
  Check(cl().GetDeviceInfo(id, kMaxItemSizes, limits.size() * sizeof(size_t), limits.data(), nullptr),
        "asking about the device");
  return {limits[0], limits[1], limits[2]};
}

Handle Device::context() {
  std::lock_guard lock(opening_);
  if (!context_) {
    constexpr intptr_t kContextPlatform = 0x1084;
    const intptr_t properties[] = {kContextPlatform, reinterpret_cast<intptr_t>(platform), 0};
    Status status;
    context_ = cl().CreateContext(properties, 1, &id, nullptr, nullptr, &status);
    Check(status, "opening the device");
  }
  return context_;
}

Handle Device::queue(size_t index) {
  std::lock_guard lock(opening_);
  Handle& queue = queues_.at(index);
  if (!queue) {
    Status status;
    queue = cl().CreateCommandQueue(context(), id, 0, &status);
    Check(status, "making a command queue");
  }
  return queue;
}

Handle Device::profiling_queue() {
  std::lock_guard lock(opening_);
  if (!profiling_queue_) {
    Status status;
    profiling_queue_ = cl().CreateCommandQueue(context(), id, kQueueProfiling, &status);
  }
  return profiling_queue_;
}

const std::vector<std::unique_ptr<Device>>& Devices() {
  DriverIfAny();
  // Never destroyed: tensors may be freed after this library's destructors have run.
  static const auto* devices = new auto(FindDevices());
  return *devices;
}

Device& DeviceAt(int index) {
  if (index < 0 || static_cast<size_t>(index) >= Devices().size()) {
    TVM_FFI_THROW(RuntimeError) << "OpenCL: there is no device " << index << "; found " << Devices().size();
  }
  return *Devices()[index];
}

}  // namespace acl
