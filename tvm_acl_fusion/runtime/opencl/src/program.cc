// Builds programs, through a cache of binaries on disk.
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "runtime.h"

namespace acl {
namespace {

// Returns the FNV-1a hash as text. It names and checks cache files; each also holds its whole key.
std::string Digest(const std::string& bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  char text[17];
  snprintf(text, sizeof text, "%016llx", static_cast<unsigned long long>(hash));
  return text;
}

// A file is the key, the binary's digest and the binary. Anything else counts as a miss.
std::string ReadCache(const std::string& path, const std::string& key) {
  std::ostringstream stream;
  stream << std::ifstream(path, std::ios::binary).rdbuf();
  std::string file = stream.str();
  size_t start = key.size() + Digest("").size();
  if (file.size() <= start || file.compare(0, key.size(), key) != 0) return "";
  std::string binary = file.substr(start);
  return file.compare(key.size(), start - key.size(), Digest(binary)) == 0 ? binary : "";
}

// A cache that cannot be written costs only time.
void WriteCache(const std::string& path, const std::string& key, const std::string& binary) {
  std::error_code error;
  std::filesystem::create_directories(Program::cache_folder, error);
  std::string temporary = path + ".XXXXXX";
  int descriptor = mkstemp(temporary.data());
  if (descriptor < 0) return;
  close(descriptor);
  bool written =
      static_cast<bool>(std::ofstream(temporary, std::ios::binary) << key << Digest(binary) << binary << std::flush);
  if (written) std::filesystem::rename(temporary, path, error);
  if (!written || error) std::filesystem::remove(temporary, error);
}

std::string Options(const Device& device) {
  std::string options = "-w -D NVIDIA_SM=" + std::to_string(device.Capability());
  // Clang may define an extension's macro though the device lacks it, as it does in Oclgrind.
  for (const char* extension : {"cl_khr_fp16", "cl_khr_integer_dot_product", "cl_arm_integer_dot_product_int8",
                                "cl_arm_integer_dot_product_accumulate_int8"}) {
    if (!device.HasExtension(extension)) options += std::string(" -D LACKS_") + extension;
  }
  return options;
}

}  // namespace

std::string Program::cache_folder;

Program::Program(Device& device, const std::string& source, const std::vector<std::string>& names) {
  // OpenCL lets threads build at once, but Oclgrind crashes when they do.
  static std::mutex one_at_a_time;
  std::unique_lock turn(one_at_a_time, std::defer_lock);
  if (device.PlatformName() == "Oclgrind") turn.lock();
  std::string key = device.PlatformName() + '\n' + device.Text(kDeviceName) + '\n' + device.Text(kDeviceVersion) +
                    '\n' + device.Text(kDriverVersion) + '\n' + Options(device) + '\n' + source;
  std::string path = cache_folder + '/' + Digest(key);
  if (Load(device, ReadCache(path, key), names)) return;
  try {
    Build(device, source, names);
  } catch (...) {
    Release();
    throw;
  }
  // Only now: Mali's driver finishes a binary when its kernels are made.
  if (std::string binary = Binary(); !binary.empty()) WriteCache(path, key, binary);
}

bool Program::Load(Device& device, const std::string& binary, const std::vector<std::string>& names) {
  if (binary.empty()) return false;
  const char* bytes = binary.data();
  size_t size = binary.size();
  Status status;
  program_ = cl().CreateProgramWithBinary(device.context(), 1, &device.id, &size, &bytes, nullptr, &status);
  if (status == 0) status = cl().BuildProgram(program_, 1, &device.id, "", nullptr, nullptr);
  if (status == 0) status = MakeKernels(names);
  if (status != 0) Release();
  return status == 0;
}

void Program::Build(Device& device, const std::string& source, const std::vector<std::string>& names) {
  const char* text = source.c_str();
  Status status;
  program_ = cl().CreateProgramWithSource(device.context(), 1, &text, nullptr, &status);
  Check(status, "making a program");
  status = cl().BuildProgram(program_, 1, &device.id, Options(device).c_str(), nullptr, nullptr);
  if (status != 0) {
    std::string log = ReadText([&](size_t n, void* to, size_t* size) {
      return cl().GetProgramBuildInfo(program_, device.id, kBuildLog, n, to, size);
    });
    Check(status, "building kernels for " + device.Text(kDeviceName) + ". The compiler says:\n" + log);
  }
  Check(MakeKernels(names), "making kernels");
}

Status Program::MakeKernels(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    Status status;
    Handle kernel = cl().CreateKernel(program_, name.c_str(), &status);
    if (status != 0) return status;
    kernels.push_back(kernel);
  }
  return 0;
}

std::string Program::Binary() const {
  size_t size = 0;
  if (cl().GetProgramInfo(program_, kBinarySizes, sizeof size, &size, nullptr) != 0) return "";
  std::string binary(size, '\0');
  char* bytes = binary.data();
  return cl().GetProgramInfo(program_, kBinaries, sizeof bytes, &bytes, nullptr) == 0 ? binary : "";
}

void Program::Release() {
  if (IsForkedChild()) return;
  for (Handle kernel : kernels) cl().ReleaseKernel(kernel);
  if (program_) cl().ReleaseProgram(program_);
  kernels.clear();
  program_ = nullptr;
}

}  // namespace acl
