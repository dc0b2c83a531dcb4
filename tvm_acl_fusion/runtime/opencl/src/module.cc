// A module of OpenCL kernels: reads TVM's format, builds the kernels and launches them.
#include <tvm/ffi/cast.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <future>
#include <map>
#include <optional>
#include <sstream>
#include <thread>

#include "runtime.h"

namespace acl {
namespace {

namespace ffi = tvm::ffi;

// Drivers have a fixed overhead for each program, but build different programs in parallel.
constexpr size_t kKernelsInProgram = 6;
constexpr char kCure[] = "; compile for this device, or for a target without local memory such as mali";

// With the device's clock, commands go to the profiling queue. With the host's, we wait before and after each launch.
enum class Clock { kDevice, kHost };

struct TracedLaunch {
  std::string name;
  Handle event = nullptr;      // with the device's clock
  int64_t start = 0, end = 0;  // with the host's
};

struct TraceState {
  Clock clock;
  std::vector<TracedLaunch> launches;
};

thread_local std::optional<TraceState> trace;  // set while this thread traces
thread_local size_t selected_queue = 0;

bool IsTracingWith(Clock clock) { return trace && trace->clock == clock; }

void Finish(Handle queue) { Check(cl().Finish(queue), "waiting for the device"); }

int64_t HostTimeWhenIdle(Handle queue) {
  Finish(queue);
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Reader {
 public:
  explicit Reader(const std::string& bytes) : rest_(bytes) {}
  template <typename Plain>
  Plain Value() {
    Plain value;
    std::memcpy(&value, Take(sizeof value).data(), sizeof value);
    return value;
  }
  uint64_t Count() { return Value<uint64_t>(); }
  std::string Text() { return std::string(Take(Count())); }

 private:
  std::string_view Take(uint64_t size) {
    if (size > rest_.size()) TVM_FFI_THROW(RuntimeError) << "OpenCL: the module of kernels is truncated";
    std::string_view part = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return part;
  }
  std::string_view rest_;
};

struct KernelInfo {
  std::string name, source;
  std::vector<DLDataType> arguments;
  std::vector<std::string> launch_tags;  // blockIdx.x counts groups, threadIdx.x the threads in one
  std::optional<ImageParameter> image;

  bool ReadsImage(const Device& device) const { return image && HasImage(device, image->shape); }
  std::string SourceFor(const Device& device) const {
    return ReadsImage(device) ? "#define READS_IMAGE\n" + source + "#undef READS_IMAGE\n" : source;
  }
};

// One kernel on one device. Its arguments are shared state, so launches are serialised.
struct BuiltKernel {
  std::shared_ptr<Program> program;
  Handle handle = nullptr;
  bool reads_image = false;
  size_t thread_limit = 0;
  Sizes axis_limits{};
  std::map<Sizes, std::unique_ptr<Program>> regrouped;
  std::mutex turn;

  bool Fits(const Sizes& local) const {
    return local[0] * local[1] * local[2] <= thread_limit &&
           std::equal(local.begin(), local.end(), axis_limits.begin(), std::less_equal());
  }
};

// Returns the bytes of the arrays that a kernel declares in lines such as `__local float4 tile[988];`.
uint64_t LocalMemoryOf(const std::string& source) {
  static const std::map<std::string, uint64_t> sizes = {
      {"bool", 1}, {"char", 1}, {"uchar", 1}, {"short", 2}, {"ushort", 2}, {"half", 2},
      {"int", 4},  {"uint", 4}, {"float", 4}, {"long", 8},  {"ulong", 8},  {"double", 8},
  };
  uint64_t bytes = 0;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    char type[16];
    unsigned long lanes = 1, count = 0;
    if (std::sscanf(line.c_str(), " __local %15[a-z]%*[0-9 ]%*[^][ ][%lu]", type, &count) != 2) continue;
    std::sscanf(line.c_str(), " __local %*[a-z]%lu", &lanes);
    if (auto size = sizes.find(type); size != sizes.end()) bytes += size->second * lanes * count;
  }
  return bytes;
}

// Returns whether the source uses the type `double`, or a vector of it.
bool UsesFloat64(std::string source) {
  std::replace_if(source.begin(), source.end(), [](unsigned char c) { return !std::isalpha(c) && c != '_'; }, ' ');
  return source.find(" double ") != std::string::npos;
}

// Checks the source before building: a driver may refuse an unsupported kernel obscurely, or give wrong results.
void CheckDeviceSupports(const std::vector<KernelInfo>& infos, const Device& device) {
  uint64_t needs = 0, has = device.Ask<uint64_t>(kLocalMemory);
  for (const KernelInfo& info : infos) needs = std::max(needs, LocalMemoryOf(info.source));
  if (needs > has) {
    TVM_FFI_THROW(RuntimeError) << "OpenCL: a kernel needs " << needs << " bytes of local memory where the device has "
                                << has << kCure;
  }
  if (device.HasFloat64()) return;
  for (const KernelInfo& info : infos) {
    if (UsesFloat64(info.source)) {
      TVM_FFI_THROW(RuntimeError) << "OpenCL: " << info.name << " uses float64, which this device lacks (cl_khr_fp64); "
                                  << "convert the model to float32, or compile it for a CPU";
    }
  }
}

// A driver may add local memory of its own, and has one status code for every resource that a launch lacks.
void CheckLaunch(Status status, const std::string& name, Handle kernel, const Device& device) {
  if (status == 0) return;
  uint64_t needs = 0, has = 0;
  cl().GetKernelWorkGroupInfo(kernel, device.id, kKernelLocalMemory, sizeof needs, &needs, nullptr);
  cl().GetDeviceInfo(device.id, kLocalMemory, sizeof has, &has, nullptr);
  std::string cause = ", which needs " + std::to_string(needs) + " bytes of local memory where the device has " +
                      std::to_string(has) + kCure;
  Check(status, "launching " + name + (has && needs > has ? cause : ""));
}

void SetArgument(Handle kernel, uint32_t index, DLDataType type, ffi::AnyView argument) {
  auto set = [&](auto value, size_t size) {
    Check(cl().SetKernelArg(kernel, index, size, &value), "setting an argument");
  };
  if (type.code == kDLOpaqueHandle) return set(argument.cast<void*>(), sizeof(Handle));
  if (type.code != kDLFloat) return set(argument.cast<int64_t>(), type.bits / 8);  // little-endian: the low bytes
  if (type.bits == 32) return set(argument.cast<float>(), 4);
  if (type.bits == 64) return set(argument.cast<double>(), 8);
  TVM_FFI_THROW(RuntimeError) << "OpenCL: a kernel cannot take a " << int{type.bits} << "-bit float by value";
}

// Returns the source with its group and local ids derived from the global id, so that any work-group size works.
std::string Regroup(const std::string& source, const Sizes& local) {
  std::ostringstream text;
  text << "#define GROUP_SIZE(d) ((d) == 0 ? " << local[0] << " : (d) == 1 ? " << local[1] << " : " << local[2] << ")\n"
       << "#undef get_local_id\n#define get_local_id(d) (get_global_id(d) % GROUP_SIZE(d))\n"
       << "#undef get_group_id\n#define get_group_id(d) (get_global_id(d) / GROUP_SIZE(d))\n"
       << source;
  return text.str();
}

class Module final : public ffi::ModuleObj {
 public:
  explicit Module(std::string bytes) : bytes_(std::move(bytes)) {
    Reader reader(bytes_);
    if (reader.Text() != "cl") TVM_FFI_THROW(RuntimeError) << "OpenCL: only modules of source code can be loaded";
    for (uint64_t count = reader.Count(); count > 0; --count) {
      KernelInfo info;
      reader.Text();  // the name again, as the key
      info.name = reader.Text();
      for (uint64_t n = reader.Count(); n > 0; --n) info.arguments.push_back(reader.Value<DLDataType>());
      for (uint64_t n = reader.Count(); n > 0; --n) info.launch_tags.push_back(reader.Text());
      for (uint64_t n = reader.Count(); n > 0; --n) reader.Value<int32_t>();  // tags that only CUDA uses
      infos_.push_back(std::move(info));
    }
    code_ = reader.Text();
    // In a fixed order, so that the same kernels always make the same programs for the cache.
    std::sort(infos_.begin(), infos_.end(), [](auto& a, auto& b) { return a.name < b.name; });
    for (KernelInfo& info : infos_) {
      info.source = SourceOf(info.name);
      info.image = DeclareImage(info.source);
    }
  }

  const char* kind() const final { return "opencl"; }
  int GetPropertyMask() const final { return ffi::Module::kBinarySerializable | ffi::Module::kRunnable; }
  ffi::Bytes SaveToBytes() const final { return ffi::Bytes(bytes_); }
  ffi::String InspectSource(const ffi::String&) const final {
    std::string text;
    for (const KernelInfo& info : infos_) text += info.source;
    return text;
  }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    auto found = std::find_if(infos_.begin(), infos_.end(), [&](auto& info) { return name == info.name; });
    if (found == infos_.end()) return std::nullopt;
    return ffi::Function::FromPacked([self = ffi::GetObjectPtr<Module>(this), index = found - infos_.begin()](
                                         ffi::PackedArgs args, ffi::Any*) { self->Launch(index, args); });
  }

 private:
  // Returns the kernel's chunk of the source, without the prototypes of all kernels that TVM puts in each chunk.
  std::string SourceOf(const std::string& name) const {
    const std::string marker = "// Function: ";
    size_t start = code_.find(marker + name + '\n');
    if (start == std::string::npos) TVM_FFI_THROW(RuntimeError) << "OpenCL: the module has no source for " << name;
    std::istringstream chunk(code_.substr(start, code_.find(marker, start + 1) - start));
    std::string source;
    for (std::string line; std::getline(chunk, line);) {
      // TVM asks for cl_khr_fp16 as soon as it sees a pointer to halves, which every device can load and store.
      if (line.rfind("#error \"Half precision", 0) == 0) continue;
      if (line.rfind("__kernel ", 0) != 0 || line.back() != ';') source += line + '\n';
    }
    return source;
  }

  // Builds all the kernels at the first launch on a device.
  std::vector<BuiltKernel>& KernelsFor(int device_index) {
    Device& device = DeviceAt(device_index);
    std::lock_guard lock(building_);
    if (auto found = built_.find(device_index); found != built_.end()) return found->second;
    CheckDeviceSupports(infos_, device);
    std::vector<BuiltKernel> kernels(infos_.size());
    std::atomic<size_t> next = 0;
    auto work = [&] {
      for (size_t first; (first = next.fetch_add(kKernelsInProgram)) < infos_.size();) Build(device, first, kernels);
    };
    size_t programs = (infos_.size() + kKernelsInProgram - 1) / kKernelsInProgram;
    {
      std::vector<std::future<void>> helpers;
      for (size_t i = 1; i < std::min<size_t>(programs, std::thread::hardware_concurrency()); ++i) {
        helpers.push_back(std::async(std::launch::async, work));
      }
      work();
      for (auto& helper : helpers) helper.get();
    }
    return built_[device_index] = std::move(kernels);
  }

  void Build(Device& device, size_t first, std::vector<BuiltKernel>& kernels) const {
    std::string source;
    std::vector<std::string> names;
    for (size_t i = first; i < std::min(first + kKernelsInProgram, infos_.size()); ++i) {
      source += infos_[i].SourceFor(device);
      names.push_back(infos_[i].name);
    }
    auto program = std::make_shared<Program>(device, source, names);
    for (size_t i = 0; i < names.size(); ++i) {
      BuiltKernel& kernel = kernels[first + i];
      kernel.program = program;
      kernel.handle = program->kernels[i];
      kernel.reads_image = infos_[first + i].ReadsImage(device);
      Check(cl().GetKernelWorkGroupInfo(kernel.handle, device.id, kKernelWorkGroupSize, sizeof kernel.thread_limit,
                                        &kernel.thread_limit, nullptr),
            "asking for a kernel's limits");
      kernel.axis_limits = device.AxisLimits();
    }
  }

  void Launch(size_t index, ffi::PackedArgs args) {
    const KernelInfo& info = infos_[index];
    TVM_FFI_ICHECK_EQ(static_cast<size_t>(args.size()), info.arguments.size() + info.launch_tags.size());
    Sizes groups{1, 1, 1}, local{1, 1, 1}, global;
    for (size_t i = 0; i < info.launch_tags.size(); ++i) {
      const std::string& tag = info.launch_tags[i];
      (tag[0] == 'b' ? groups : local).at(tag.back() - 'x') = args[info.arguments.size() + i].cast<int64_t>();
    }
    for (size_t axis = 0; axis < 3; ++axis) {
      if ((global[axis] = groups[axis] * local[axis]) == 0) return;
    }
    Device& device = DeviceAt(CurrentDevice());
    BuiltKernel& kernel = KernelsFor(CurrentDevice())[index];
    std::lock_guard lock(kernel.turn);
    bool fits = kernel.Fits(local);
    Handle handle = fits ? kernel.handle : Regrouped(device, info, kernel, local);
    for (size_t i = 0; i < info.arguments.size(); ++i) {
      ffi::AnyView argument = args[i];
      if (kernel.reads_image && i == info.image->index) {
        argument = ImageOf(device, argument.cast<void*>(), info.image->shape);
      } else if (info.arguments[i].code == kDLOpaqueHandle) {
        MarkWritten(argument.cast<void*>());
      }
      SetArgument(handle, i, info.arguments[i], argument);
    }
    Handle queue = CurrentQueue(device), event = nullptr;
    int64_t start = IsTracingWith(Clock::kHost) ? HostTimeWhenIdle(queue) : 0;
    Status status = cl().EnqueueNDRangeKernel(queue, handle, 3, nullptr, global.data(), fits ? local.data() : nullptr,
                                              0, nullptr, IsTracingWith(Clock::kDevice) ? &event : nullptr);
    CheckLaunch(status, info.name, handle, device);
    int64_t end = IsTracingWith(Clock::kHost) ? HostTimeWhenIdle(queue) : 0;
    if (trace) trace->launches.push_back({info.name, event, start, end});
  }

  // Handles a kernel whose work-group size exceeds its own limit, by letting the driver choose the size.
  static Handle Regrouped(Device& device, const KernelInfo& info, BuiltKernel& kernel, const Sizes& local) {
    if (info.source.find("__local ") != std::string::npos) {
      TVM_FFI_THROW(RuntimeError) << "OpenCL: " << info.name << " shares local memory among "
                                  << local[0] * local[1] * local[2] << " threads, but " << device.Text(kDeviceName)
                                  << " allows it " << std::min(kernel.thread_limit, kernel.axis_limits[0]) << kCure;
    }
    auto& program = kernel.regrouped[local];
    if (!program) {
      program = std::make_unique<Program>(device, Regroup(info.SourceFor(device), local), std::vector{info.name});
    }
    return program->kernels[0];
  }

  std::string bytes_, code_;
  std::vector<KernelInfo> infos_;
  std::map<int, std::vector<BuiltKernel>> built_;
  std::mutex building_;
};

ffi::Module FromBytes(const ffi::Bytes& bytes) { return ffi::Module(ffi::make_object<Module>(std::string(bytes))); }

// Runs `work`, and returns [kernel, start, end] for each launch that it made, or nothing if the driver gave no times.
std::optional<ffi::Array<ffi::Any>> TraceWith(Clock clock, Device& device, const ffi::Function& work) {
  Handle queue = clock == Clock::kDevice ? device.profiling_queue() : device.queue();
  if (!queue) return std::nullopt;
  Finish(device.queue());
  trace = {clock, {}};
  struct Scope {
    Handle queue;
    ~Scope() {
      cl().Finish(queue);
      for (const TracedLaunch& launch : trace->launches) {
        if (launch.event) cl().ReleaseEvent(launch.event);
      }
      trace.reset();
    }
  } scope{queue};
  work();
  Finish(queue);
  ffi::Array<ffi::Any> launches;
  for (auto [name, event, start, end] : trace->launches) {
    if (event) {
      Status status = cl().GetEventProfilingInfo(event, kCommandStart, sizeof start, &start, nullptr);
      if (status == 0) status = cl().GetEventProfilingInfo(event, kCommandEnd, sizeof end, &end, nullptr);
      if (status != 0 || end == 0) return std::nullopt;
    }
    launches.push_back(ffi::Array<ffi::Any>{ffi::String(name), start, end});
  }
  return launches;
}

// Traces in nanoseconds of the device's clock, or of the host's if the driver has none. It may run `work` twice.
ffi::Array<ffi::Any> Trace(int device_index, const ffi::Function& work) {
  Device& device = DeviceAt(device_index);
  if (device.has_timestamps) {
    if (auto launches = TraceWith(Clock::kDevice, device, work)) return *launches;
    device.has_timestamps = false;
  }
  return *TraceWith(Clock::kHost, device, work);
}

// Serialises the compiler's output in the format of saved modules, so that there is only one loader.
ffi::Module FromCompiler(const ffi::Bytes& code, const ffi::String& format,
                         const ffi::Map<ffi::String, ffi::Any>& infos, const ffi::Any&) {
  std::string bytes;
  auto put = [&](auto value) { bytes.append(reinterpret_cast<const char*>(&value), sizeof value); };
  auto put_text = [&](const std::string& text) { put(uint64_t{text.size()}), bytes += text; };
  put_text(format);
  put(uint64_t{infos.size()});
  for (auto [key, value] : infos) {
    // The layout of TVM's runtime.FunctionInfo, whose header the wheel does not ship whole.
    struct Fields : ffi::Object {
      ffi::String name;
      ffi::Array<DLDataType> arguments;
      ffi::Array<ffi::String> launch_tags;
    };
    const auto* info = static_cast<const Fields*>(value.cast<ffi::ObjectRef>().get());
    put_text(key);
    put_text(info->name);
    put(uint64_t{info->arguments.size()});
    for (DLDataType type : info->arguments) put(type);
    put(uint64_t{info->launch_tags.size()});
    for (const ffi::String& tag : info->launch_tags) put_text(tag);
    put(uint64_t{0});
  }
  put_text(code);
  return FromBytes(bytes);
}

}  // namespace

Handle CurrentQueue(Device& device) {
  return IsTracingWith(Clock::kDevice) ? device.profiling_queue() : device.queue(selected_queue);
}

void RegisterModule() {
  ffi::reflection::GlobalDef()
      .def("ffi.Module.create.opencl", FromCompiler)
      .def("ffi.Module.load_from_bytes.opencl", FromBytes)
      .def("acl.opencl.select_queue", [](int index) { selected_queue = index; })
      .def("acl.opencl.trace", Trace);
}

}  // namespace acl
