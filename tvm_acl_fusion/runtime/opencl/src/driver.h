// Loads the OpenCL driver at run time and lists its devices. Declares the subset of OpenCL 1.2 that we call.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace acl {

using Handle = void*;  // any OpenCL object
using Status = int32_t;
using Sizes = std::array<size_t, 3>;

constexpr uint32_t kPlatformName = 0x0902;
constexpr uint32_t kDeviceType = 0x1000, kComputeUnits = 0x1002, kMaxWorkGroupSize = 0x1004, kGlobalMemory = 0x101F,
                   kLocalMemory = 0x1023, kDeviceName = 0x102B, kDriverVersion = 0x102D, kDeviceVersion = 0x102F;
constexpr uint32_t kMaxItemAxes = 0x1003, kMaxItemSizes = 0x1005, kAvailable = 0x1027, kCompilerAvailable = 0x1028;
constexpr uint32_t kVendor = 0x102C, kExtensions = 0x1030, kNvidiaMajor = 0x4000, kNvidiaMinor = 0x4001;
constexpr uint32_t kImageMaxWidth = 0x1011, kImageMaxHeight = 0x1012, kImageSupport = 0x1016, kUnifiedMemory = 0x1035,
                   kImagePitchAlignment = 0x104A;
constexpr uint32_t kBinarySizes = 0x1165, kBinaries = 0x1166, kBuildLog = 0x1183, kKernelWorkGroupSize = 0x11B0;
constexpr uint32_t kKernelLocalMemory = 0x11B2, kCommandStart = 0x1282, kCommandEnd = 0x1283;
constexpr uint64_t kTypeCpu = 2, kTypeGpu = 4, kTypeAll = 0xFFFFFFFF, kReadWrite = 1, kQueueProfiling = 2;
constexpr uint64_t kReadOnly = 4, kAllocHostPointer = 16, kMapRead = 1, kMapWrite = 2, kMapInvalidate = 4;

#define ACL_OPENCL_FUNCTIONS(X)                                                                                        \
  X(Status, GetPlatformIDs, uint32_t, Handle*, uint32_t*)                                                              \
  X(Status, GetPlatformInfo, Handle, uint32_t, size_t, void*, size_t*)                                                 \
  X(Status, GetDeviceIDs, Handle, uint64_t, uint32_t, Handle*, uint32_t*)                                              \
  X(Status, GetDeviceInfo, Handle, uint32_t, size_t, void*, size_t*)                                                   \
  X(Handle, CreateContext, const intptr_t*, uint32_t, const Handle*, void*, void*, Status*)                            \
  X(Handle, CreateCommandQueue, Handle, Handle, uint64_t, Status*)                                                     \
  X(Status, Finish, Handle)                                                                                            \
  X(Handle, CreateBuffer, Handle, uint64_t, size_t, void*, Status*)                                                    \
  X(Status, ReleaseMemObject, Handle)                                                                                  \
  X(Status, EnqueueReadBuffer, Handle, Handle, uint32_t, size_t, size_t, void*, uint32_t, Handle*, Handle*)            \
  X(Status, EnqueueWriteBuffer, Handle, Handle, uint32_t, size_t, size_t, const void*, uint32_t, Handle*, Handle*)     \
  X(Status, EnqueueCopyBuffer, Handle, Handle, Handle, size_t, size_t, size_t, uint32_t, Handle*, Handle*)             \
  X(void*, EnqueueMapBuffer, Handle, Handle, uint32_t, uint64_t, size_t, size_t, uint32_t, Handle*, Handle*, Status*)  \
  X(Status, EnqueueUnmapMemObject, Handle, Handle, void*, uint32_t, Handle*, Handle*)                                  \
  X(Handle, CreateImage, Handle, uint64_t, const void*, const void*, void*, Status*)                                   \
  X(Status, EnqueueCopyBufferToImage, Handle, Handle, Handle, size_t, const size_t*, const size_t*, uint32_t, Handle*, \
    Handle*)                                                                                                           \
  X(Handle, CreateProgramWithSource, Handle, uint32_t, const char**, const size_t*, Status*)                           \
  X(Handle, CreateProgramWithBinary, Handle, uint32_t, const Handle*, const size_t*, const char**, Status*, Status*)   \
  X(Status, BuildProgram, Handle, uint32_t, const Handle*, const char*, void*, void*)                                  \
  X(Status, GetProgramInfo, Handle, uint32_t, size_t, void*, size_t*)                                                  \
  X(Status, GetProgramBuildInfo, Handle, Handle, uint32_t, size_t, void*, size_t*)                                     \
  X(Status, ReleaseProgram, Handle)                                                                                    \
  X(Handle, CreateKernel, Handle, const char*, Status*)                                                                \
  X(Status, GetKernelWorkGroupInfo, Handle, Handle, uint32_t, size_t, void*, size_t*)                                  \
  X(Status, SetKernelArg, Handle, uint32_t, size_t, const void*)                                                       \
  X(Status, EnqueueNDRangeKernel, Handle, Handle, uint32_t, const size_t*, const size_t*, const size_t*, uint32_t,     \
    Handle*, Handle*)                                                                                                  \
  X(Status, ReleaseKernel, Handle)                                                                                     \
  X(Status, GetEventProfilingInfo, Handle, uint32_t, size_t, void*, size_t*)                                           \
  X(Status, ReleaseEvent, Handle)

struct Driver {
#define ACL_DECLARE(Result, name, ...) Result (*name)(__VA_ARGS__);
  ACL_OPENCL_FUNCTIONS(ACL_DECLARE)
#undef ACL_DECLARE
};

// Opens the driver on first use. Throws where there is none, and in a child forked after that.
const Driver& cl();

// Returns whether this is such a forked child, which must not touch the parent's OpenCL objects.
bool IsForkedChild();

// Throws an error that names the status, unless that is success.
void Check(Status status, const std::string& doing);

// Reads a string through one of the clGet…Info functions, whose last three arguments `query` takes.
template <typename Query>
std::string ReadText(Query query) {
  size_t size = 0;
  Check(query(0, nullptr, &size), "asking the driver");
  std::string text(size + 1, '\0');
  Check(query(size, text.data(), nullptr), "asking the driver");
  return text.c_str();
}

class Device {
 public:
  Device(Handle platform, Handle id) : platform(platform), id(id) {}

  template <typename Number>
  Number Ask(uint32_t what) const {
    Number number{};
    Check(cl().GetDeviceInfo(id, what, sizeof number, &number, nullptr), "asking about the device");
    return number;
  }
  std::string Text(uint32_t what) const;
  std::string PlatformName() const;
  bool HasExtension(const char* name) const { return Text(kExtensions).find(name) != std::string::npos; }
  bool HasFloat64() const { return HasExtension("cl_khr_fp64") || HasExtension("cl_amd_fp64"); }
  bool HasImages() const { return Ask<uint32_t>(kImageSupport); }
  // The number of texels that a row must be a multiple of, in an image that views a buffer. 0 if none can.
  uint32_t ImagePitchAlignment() const {
    return HasExtension("cl_khr_image2d_from_buffer") ? Ask<uint32_t>(kImagePitchAlignment) : 0;
  }
  // The query is deprecated, so a driver may refuse it.
  bool SharesHostMemory() const {
    uint32_t answer = 0;
    return cl().GetDeviceInfo(id, kUnifiedMemory, sizeof answer, &answer, nullptr) == 0 && answer;
  }
  // NVIDIA's compute capability, such as 90, which says what PTX a kernel may hold. 0 for other devices.
  uint32_t Capability() const {
    if (!HasExtension("cl_nv_device_attribute_query")) return 0;
    return 10 * Ask<uint32_t>(kNvidiaMajor) + Ask<uint32_t>(kNvidiaMinor);
  }

  // The most threads along each axis of a work-group, which may be fewer than the most in all.
  Sizes AxisLimits() const;

  Handle context();
  // Queue 0 is in order and has the kernels of all threads, so a buffer may be reused as soon as its last reader is
  // enqueued. The others are for uploads and downloads that overlap with kernels.
  Handle queue(size_t index = 0);
  // Null where the driver refuses one, as Rusticl may.
  Handle profiling_queue();

  const Handle platform, id;
  std::atomic<bool> has_timestamps = true;  // until the driver shows otherwise

 private:
  Handle context_ = nullptr, profiling_queue_ = nullptr;
  std::array<Handle, 3> queues_{};
  std::recursive_mutex opening_;  // not call_once, which with an older glibc can hang after an attempt that threw
};

// Returns the devices that can build and run kernels: GPUs, then accelerators, then CPUs. Empty with no driver.
const std::vector<std::unique_ptr<Device>>& Devices();
Device& DeviceAt(int index);

}  // namespace acl
