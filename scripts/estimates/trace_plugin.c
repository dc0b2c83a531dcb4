// A plugin for qemu-aarch64 7 that counts the first thread's instructions between two marks, and samples their order.
//   qemu-aarch64 -plugin trace_plugin,out=FILE ...
// FILE gets a line "W id..." for each sampled window, and then "B id address executions word..." for each block.
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Debian does not package QEMU's header.
int qemu_plugin_version = 1;
size_t qemu_plugin_tb_n_insns(const void* translation);
uint64_t qemu_plugin_tb_vaddr(const void* translation);
void qemu_plugin_register_vcpu_tb_exec_cb(void* translation, void* callback, int flags, void* data);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void* callback);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void* callback);

enum { kPeriod = 50000, kWindow = 2000 };  // in instructions: each period has one window
// The marks are calls of umask, which Python can make and no engine does.
enum { kUmask = 166, kStartMark = 0751, kStopMark = 0752 };

typedef struct Block {
  struct Block* next;
  uint64_t address, executions;
  uint32_t id, size, words[];
} Block;

static Block* blocks;
static FILE* out;
static bool counting;
static uint64_t instructions, next_window, window_end;

static void OnExecution(unsigned thread, Block* block) {
  if (!counting || thread != 0) return;
  block->executions++;
  if (instructions >= next_window) {
    fputs("\nW", out);
    window_end = instructions + kWindow;
    // At a random offset, so that no loop keeps step with the windows.
    next_window = (next_window / kPeriod + 1) * kPeriod + rand() % (kPeriod - 2 * kWindow);
  }
  if (instructions < window_end) fprintf(out, " %" PRIu32, block->id);
  instructions += block->size;
}

static void OnTranslation(uint64_t plugin, void* translation) {
  size_t size = qemu_plugin_tb_n_insns(translation);
  Block* block = malloc(sizeof *block + size * sizeof *block->words);
  *block = (Block){blocks, qemu_plugin_tb_vaddr(translation), 0, blocks ? blocks->id + 1 : 0, size};
  // A 64-bit guest shares the host's addresses.
  memcpy(block->words, (void*)block->address, size * sizeof *block->words);
  blocks = block;
  qemu_plugin_register_vcpu_tb_exec_cb(translation, OnExecution, 0, block);
}

static void WriteBlocks(void) {
  for (Block* block = blocks; block; block = block->next) {
    if (!block->executions) continue;
    fprintf(out, "\nB %" PRIu32 " %" PRIx64 " %" PRIu64, block->id, block->address, block->executions);
    for (uint32_t i = 0; i < block->size; ++i) fprintf(out, " %08" PRIx32, block->words[i]);
  }
  fputs("\n", out);
  fflush(out);
}

static void OnSystemCall(uint64_t plugin, unsigned thread, int64_t number, uint64_t argument) {
  if (number != kUmask || (argument != kStartMark && argument != kStopMark)) return;
  counting = argument == kStartMark;
  if (!counting) WriteBlocks();
}

int qemu_plugin_install(uint64_t plugin, const void* info, int argc, char** argv) {
  if (argc != 1 || strncmp(argv[0], "out=", 4) != 0 || !(out = fopen(argv[0] + 4, "w"))) return 1;
  qemu_plugin_register_vcpu_tb_trans_cb(plugin, OnTranslation);
  qemu_plugin_register_vcpu_syscall_cb(plugin, OnSystemCall);
  return 0;
}
