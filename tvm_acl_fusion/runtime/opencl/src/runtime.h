// Declarations that the runtime's source files share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "driver.h"

namespace acl {

// Returns the device that TVM last chose in this thread.
int CurrentDevice();

// Returns the queue for this thread's launches and copies. OpenCL keeps no order between two queues.
Handle CurrentQueue(Device& device);

// A 2D image of RGBA texels.
struct ImageShape {
  uint32_t type;  // of a channel
  size_t width, height;
};

struct ImageParameter {
  size_t index;
  ImageShape shape;
};

// Finds the buffer that a kernel can read as an image, if it has one, and lets `READS_IMAGE` decide its type.
std::optional<ImageParameter> DeclareImage(std::string& source);

// Returns whether the device has images of this shape.
bool HasImage(const Device& device, const ImageShape& shape);

// Returns an image with the buffer's contents: a view of it where the device allows that, and otherwise a copy.
Handle ImageOf(Device& device, Handle buffer, const ImageShape& shape);

// Call it for every command that may write to the buffer, so that its images are copied anew.
void MarkWritten(Handle buffer);

void ReleaseImages(Handle buffer);

void RegisterDeviceApi();
void RegisterModule();

// A built program, and the kernels asked of it.
class Program {
 public:
  // Builds `source`, or loads the binary that the cache holds for this device, driver and source.
  Program(Device& device, const std::string& source, const std::vector<std::string>& names);
  Program(const Program&) = delete;
  ~Program() { Release(); }

  std::vector<Handle> kernels;  // in the order of `names`

  static std::string cache_folder;

 private:
  bool Load(Device& device, const std::string& binary, const std::vector<std::string>& names);
  void Build(Device& device, const std::string& source, const std::vector<std::string>& names);
  Status MakeKernels(const std::vector<std::string>& names);
  std::string Binary() const;
  void Release();
  Handle program_ = nullptr;
};

}  // namespace acl
