// Stands before the real driver, and is as strict as OpenCL lets a driver be. The variable QUIRK says in what.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
enum { AXIS_LIMIT = 16, MAX_WORK_ITEM_SIZES = 0x1005, AVAILABLE = 0x1027, COMPILER_AVAILABLE = 0x1028 };
enum { TYPE = 0x1000, LOCAL_MEM_SIZE = 0x1023, VENDOR = 0x102C, EXTENSIONS = 0x1030 };
enum { IMAGE_MAX_HEIGHT = 0x1012, IMAGE_SUPPORT = 0x1016, HOST_UNIFIED_MEMORY = 0x1035 };
enum { TYPE_GPU = 4, QUEUE_PROFILING = 2 };

static int has(const char* quirk) { return strcmp(getenv("QUIRK"), quirk) == 0; }

static int has_arm_dot(void) { return strncmp(getenv("QUIRK"), "cl_arm_", 7) == 0; }

static int answer(const char* text, void* value, size_t* needed) {
  if (value) strcpy(value, text);
  if (needed) *needed = strlen(text) + 1;
  return 0;
}

int clGetDeviceInfo(void* device, uint32_t what, size_t size, void* value, size_t* needed) {
  if (what == EXTENSIONS && has("no float64")) return answer("cl_khr_icd", value, needed);
  if (what == EXTENSIONS && has_arm_dot()) return answer(getenv("QUIRK"), value, needed);
  if (what == VENDOR && (has("arm gpu") || has("arm cpu"))) return answer("ARM", value, needed);
  int status = REAL(clGetDeviceInfo)(device, what, size, value, needed);
  if (what == TYPE && has("arm gpu")) *(uint64_t*)value = TYPE_GPU;
  // The real driver has more, so this one runs a kernel that needs too much without a word.
  if (what == LOCAL_MEM_SIZE && has("32 KiB")) *(uint64_t*)value = 32 << 10;
  if (what == LOCAL_MEM_SIZE && has("48 KiB")) *(uint64_t*)value = 48 << 10;
  if (what == MAX_WORK_ITEM_SIZES && has("short axis")) *(size_t*)value = AXIS_LIMIT;
  if (what == IMAGE_MAX_HEIGHT && has("small images")) *(size_t*)value = 4;
  if ((what == IMAGE_SUPPORT && has("no images")) || (what == HOST_UNIFIED_MEMORY && has("own memory"))) {
    *(uint32_t*)value = 0;
  }
  if ((what == AVAILABLE && has("unavailable")) || (what == COMPILER_AVAILABLE && has("no compiler"))) {
    *(uint32_t*)value = 0;
  }
  return status;
}

int clEnqueueNDRangeKernel(void* queue, void* kernel, uint32_t axes, size_t* offset, size_t* global, size_t* local,
                           uint32_t count, void* wait_for, void* event) {
  if (has("short axis") && local && local[0] > AXIS_LIMIT) return -55;
  return REAL(clEnqueueNDRangeKernel)(queue, kernel, axes, offset, global, local, count, wait_for, event);
}

// These three say what the runtime asks for, if the variable TELL is set.
static void tell(const char* word) {
  if (getenv("TELL")) puts(word), fflush(stdout);
}

void* clCreateImage(void* context, uint64_t flags, void* format, size_t* description, void* host, int* status) {
  tell("image");
  if (has("no images") || (has("small images") && description[2] > 4)) return *status = -40, NULL;
  return REAL(clCreateImage)(context, flags, format, description, host, status);
}

int clEnqueueWriteBuffer(void* queue, void* buffer, uint32_t blocks, size_t offset, size_t size, void* host,
                         uint32_t count, void* wait_for, void* event) {
  tell("write");
  return REAL(clEnqueueWriteBuffer)(queue, buffer, blocks, offset, size, host, count, wait_for, event);
}

int clEnqueueReadBuffer(void* queue, void* buffer, uint32_t blocks, size_t offset, size_t size, void* host,
                        uint32_t count, void* wait_for, void* event) {
  tell("read");
  return REAL(clEnqueueReadBuffer)(queue, buffer, blocks, offset, size, host, count, wait_for, event);
}

// Only Arm's driver has these extensions. Here their functions add one, so that a test sees each call.
void* clCreateProgramWithSource(void* context, uint32_t count, const char** texts, size_t* sizes, int* status) {
  if (!has_arm_dot()) return REAL(clCreateProgramWithSource)(context, count, texts, sizes, status);
  const char* parts[] = {"#define ", getenv("QUIRK"),
                         "\nint arm_dot(char4 a, char4 b) { return 1 + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }"
                         "\nint arm_dot_acc(char4 a, char4 b, int sum) { return sum + arm_dot(a, b); }\n",
                         texts[0]};
  return REAL(clCreateProgramWithSource)(context, 4, parts, NULL, status);
}

void* clCreateCommandQueue(void* context, void* device, uint64_t properties, int* status) {
  if (has("no profiling queue") && properties & QUEUE_PROFILING) return *status = -35, NULL;
  return REAL(clCreateCommandQueue)(context, device, properties, status);
}

int clGetEventProfilingInfo(void* event, uint32_t what, size_t size, void* value, size_t* needed) {
  if (has("no timestamps")) return -7;
  if (has("zero timestamps")) return *(uint64_t*)value = 0;
  return REAL(clGetEventProfilingInfo)(event, what, size, value, needed);
}

// A driver allocates when it likes, so it may find only now that memory has run out.
int clFinish(void* queue) {
  int status = REAL(clFinish)(queue);
  return has("late failure") ? -4 : status;
}
