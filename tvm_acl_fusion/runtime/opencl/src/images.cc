// Lets kernels read a buffer of weights as an image.
#include <algorithm>
#include <cstdio>
#include <map>
#include <sstream>
#include <tuple>

#include "runtime.h"

namespace acl {
namespace {

constexpr uint32_t kRgba = 0x10B5, kImage2d = 0x10F1, kSignedInt32 = 0x10D9, kHalfFloat = 0x10DD, kFloat = 0x10DE;

struct Format {  // cl_image_format
  uint32_t order, type;
};

struct Description {  // cl_image_desc
  uint32_t type;
  size_t width, height, depth, array_size, row_pitch, slice_pitch;
  uint32_t mip_levels, samples;
  Handle buffer;
};

struct Image {
  ImageShape shape;
  Handle handle;
  bool is_view;     // of the buffer's own memory, and not a copy
  bool is_current;  // a copy is not, once the buffer may have been written
};

struct Registry {
  std::mutex mutex;
  std::multimap<Handle, Image> images;  // by buffer
};

// Never destroyed: tensors may be freed after this library's destructors have run.
Registry& Images() {
  static auto* registry = new Registry;
  return *registry;
}

Image MakeImage(Device& device, Handle buffer, const ImageShape& shape) {
  Format format{kRgba, shape.type};
  Description description{kImage2d, shape.width, shape.height, 0, 0, 0, 0, 0, 0, nullptr};
  Status status;
  if (uint32_t alignment = device.ImagePitchAlignment(); alignment && shape.width % alignment == 0) {
    Description view = description;
    view.buffer = buffer, view.row_pitch = shape.width * (shape.type == kHalfFloat ? 8 : 16);
    Handle handle = cl().CreateImage(device.context(), kReadOnly, &format, &view, nullptr, &status);
    if (status == 0) return {shape, handle, true, true};
  }
  Handle handle = cl().CreateImage(device.context(), kReadOnly, &format, &description, nullptr, &status);
  Check(status, "making an image of weights");
  return {shape, handle, false, false};
}

}  // namespace

std::optional<ImageParameter> DeclareImage(std::string& source) {
  static const std::map<std::string, uint32_t> types = {
      {"float32", kFloat}, {"float16", kHalfFloat}, {"int32", kSignedInt32}};
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    char type[16], name[64];
    size_t width, height;
    if (std::sscanf(line.c_str(), " image_of_%15[a-z0-9](%63[^,], %zu, %zu", type, name, &width, &height) != 4)
      continue;
    size_t signature = source.find("__kernel "), end = source.find(std::string(" ") + name, signature);
    size_t start = source.rfind("__global ", end);
    size_t index = std::count(source.begin() + signature, source.begin() + start, ',');
    source.insert(end, ")").insert(start, "IMAGE_OR(");
    return ImageParameter{index, {types.at(type), width, height}};
  }
  return std::nullopt;
}

bool HasImage(const Device& device, const ImageShape& shape) {
  return device.HasImages() && shape.width <= device.Ask<size_t>(kImageMaxWidth) &&
         shape.height <= device.Ask<size_t>(kImageMaxHeight);
}

Handle ImageOf(Device& device, Handle buffer, const ImageShape& shape) {
  std::lock_guard lock(Images().mutex);
  auto [first, last] = Images().images.equal_range(buffer);
  auto found = std::find_if(first, last, [&](const auto& entry) {
    const ImageShape& other = entry.second.shape;
    return std::tie(other.type, other.width, other.height) == std::tie(shape.type, shape.width, shape.height);
  });
  bool is_new = found == last;
  Image& image = (is_new ? Images().images.emplace(buffer, MakeImage(device, buffer, shape)) : found)->second;
  if (!image.is_current) {
    const Sizes origin{0, 0, 0}, region{shape.width, shape.height, 1};
    Handle queue = CurrentQueue(device);
    Check(cl().EnqueueCopyBufferToImage(queue, buffer, image.handle, 0, origin.data(), region.data(), 0, nullptr,
                                        nullptr),
          "copying weights into an image");
    // Threads share a model's weights, and one that is being profiled has another queue.
    if (is_new) Check(cl().Finish(queue), "copying weights into an image");
    image.is_current = true;
  }
  return image.handle;
}

void MarkWritten(Handle buffer) {
  std::lock_guard lock(Images().mutex);
  auto [first, last] = Images().images.equal_range(buffer);
  for (; first != last; ++first) first->second.is_current = first->second.is_view;
}

void ReleaseImages(Handle buffer) {
  std::lock_guard lock(Images().mutex);
  auto [first, last] = Images().images.equal_range(buffer);
  for (auto entry = first; entry != last; ++entry) cl().ReleaseMemObject(entry->second.handle);
  Images().images.erase(first, last);
}

}  // namespace acl
