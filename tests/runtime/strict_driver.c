// Stands before the real driver, and is as strict as OpenCL lets a driver be. The variable QUIRK says in what.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
enum { AXIS_LIMIT = 16, MAX_WORK_ITEM_SIZES = 0x1005, AVAILABLE = 0x1027, COMPILER_AVAILABLE = 0x1028 };

static int has(const char* quirk) { return strcmp(getenv("QUIRK"), quirk) == 0; }

int clGetDeviceInfo(void* device, uint32_t what, size_t size, void* value, size_t* needed) {
  int status = REAL(clGetDeviceInfo)(device, what, size, value, needed);
  if (what == MAX_WORK_ITEM_SIZES && has("short axis")) *(size_t*)value = AXIS_LIMIT;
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

// A driver allocates when it likes, so it may find only now that memory has run out.
int clFinish(void* queue) {
  int status = REAL(clFinish)(queue);
  return has("late failure") ? -4 : status;
}
