// Builds OpenCL files on the first device and makes their kernels, so that Mesa prints what it compiles.
//   build_kernels OPTIONS FILE.cl...
// What Mesa prints for a file stands between the lines "## file FILE" and "## status CODE".
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// Declared here, so that the cross compiler needs no OpenCL headers.
typedef void* Handle;
int clGetPlatformIDs(uint32_t, Handle*, uint32_t*);
int clGetDeviceIDs(Handle, uint64_t, uint32_t, Handle*, uint32_t*);
Handle clCreateContext(void*, uint32_t, Handle*, void*, void*, int*);
Handle clCreateProgramWithSource(Handle, uint32_t, const char**, size_t*, int*);
int clBuildProgram(Handle, uint32_t, Handle*, const char*, void*, void*);
int clGetProgramBuildInfo(Handle, Handle, uint32_t, size_t, void*, size_t*);
int clCreateKernelsInProgram(Handle, uint32_t, Handle*, uint32_t*);
static const uint64_t kAnyDevice = 0xFFFFFFFF;
enum { kBuildLog = 0x1183, kMaxKernels = 64 };

static char* ReadFile(const char* path) {
  char* text = NULL;
  size_t capacity = 0;
  FILE* file = fopen(path, "r");
  if (!file || getdelim(&text, &capacity, '\0', file) < 0) {
    perror(path);
    exit(1);
  }
  fclose(file);
  return text;
}

static int Build(Handle context, Handle device, const char* source, const char* options) {
  int status;
  Handle program = clCreateProgramWithSource(context, 1, &source, NULL, &status);
  if (status != 0) return status;
  status = clBuildProgram(program, 1, &device, options, NULL, NULL);
  if (status != 0) {
    static char log[1 << 20];
    if (clGetProgramBuildInfo(program, device, kBuildLog, sizeof log, log, NULL) == 0) puts(log);
    return status;
  }
  Handle kernels[kMaxKernels];
  return clCreateKernelsInProgram(program, kMaxKernels, kernels, NULL);
}

int main(int argc, char** argv) {
  // Mesa writes to both streams, and the order matters.
  dup2(STDOUT_FILENO, STDERR_FILENO);
  setvbuf(stdout, NULL, _IONBF, 0);
  Handle platform, device;
  if (clGetPlatformIDs(1, &platform, NULL) != 0 || clGetDeviceIDs(platform, kAnyDevice, 1, &device, NULL) != 0) {
    puts("there is no OpenCL device");
    return 1;
  }
  Handle context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  for (int i = 2; i < argc; ++i) {
    printf("## file %s\n", argv[i]);
    char* source = ReadFile(argv[i]);
    printf("## status %d\n", Build(context, device, source, argv[1]));
    free(source);
  }
  return 0;
}
