// Runs a grid, one threadgroup at a time, with a fiber for each thread.
//
// A thread runs until it must wait for others, and a simdgroup until a threadgroup barrier. No GPU
// keeps threads further apart, so a missing barrier shows in one of the two orders.
#pragma once

#include "fibers.h"

struct uint3 {
  unsigned x, y, z;
};

namespace shim {

constexpr int kLanes = 32, kMaxThreads = 256;
constexpr unsigned long kMaxThreadgroupBytes = 32768;
constexpr int kStackBytes = 128 * 1024 + 320;  // The excess spreads stacks over the cache's sets.

enum class Wait { kSimdgroup, kThreadgroup, kEnd };

struct Thread {
  void* stack;
  int index, lane;
  Wait wait;
  int line;                    // of the call that waits
  unsigned long matrix_trace;  // sums up its matrix operations, which a simdgroup must share
  int arrays;                  // of threadgroup memory, that it has declared
  int exchanges;
};

static Thread* self;
static void* scheduler;
static void* const* buffers;
static uint3 threadgroup_place;
static int threadgroup_size, threadgroup_arrays;
static unsigned long threadgroup_bytes;

// Calls the kernel. The generated source defines it.
static void run_kernel();

inline void wait_for(Wait wait, int line) {
  self->wait = wait;
  self->line = line;
  switch_stacks(&self->stack, scheduler);
}

// Threadgroup memory starts undefined. Here it starts as NaN, or -1.
inline void declare_array(void* array, unsigned long bytes) {
  if (self->arrays++ < threadgroup_arrays) return;
  ++threadgroup_arrays;
  threadgroup_bytes += (bytes + 15) / 16 * 16;
  __builtin_memset(array, 0xff, bytes);
}

// Every lane's `value`. Two boards take turns, as a lane may post again before others have read.
template <typename T>
const T* exchange(T value, int line) {
  static T boards[2][kLanes];
  T* board = boards[self->exchanges++ % 2];
  board[self->lane] = value;
  wait_for(Wait::kSimdgroup, line);
  return board;
}

// The attributes that a kernel may ask for.
inline uint3 threadgroup_position_in_grid() { return threadgroup_place; }
inline unsigned simdgroup_index_in_threadgroup() { return self->index / kLanes; }
inline unsigned thread_index_in_simdgroup() { return self->lane; }
inline uint3 thread_position_in_grid() {
  const uint3 place = threadgroup_place;
  return {place.x * threadgroup_size + self->index, place.y, place.z};
}

static void run_thread() {
  run_kernel();
  wait_for(Wait::kEnd, 0);
}

inline bool wait_together(const Thread& a, const Thread& b) {
  return a.wait == b.wait && a.line == b.line;
}

// Each of these gives a fault, or null.

static const char* run_simdgroup(Thread* lanes, bool backward) {
  do {
    for (int i = 0; i < kLanes; ++i) {
      self = &lanes[backward ? kLanes - 1 - i : i];
      switch_stacks(&scheduler, self->stack);
    }
    for (int i = 1; i < kLanes; ++i) {
      if (!wait_together(lanes[i], lanes[0])) return "a simdgroup's lanes wait in different places";
      if (lanes[i].matrix_trace != lanes[0].matrix_trace) {
        return "a simdgroup's lanes differ in their matrix operations";
      }
    }
  } while (lanes[0].wait == Wait::kSimdgroup);
  return nullptr;
}

static const char* run_threadgroup(bool backward) {
  static Thread threads[kMaxThreads];
  alignas(16) static char stacks[kMaxThreads][kStackBytes];
  for (int i = 0; i < threadgroup_size; ++i) {
    threads[i] = Thread{fresh_stack(stacks[i] + kStackBytes, run_thread), i, i % kLanes};
  }
  threadgroup_arrays = threadgroup_bytes = 0;
  do {
    for (int i = 0; i < threadgroup_size; i += kLanes) {
      Thread* lanes = threads + (backward ? threadgroup_size - kLanes - i : i);
      if (const char* fault = run_simdgroup(lanes, backward)) return fault;
    }
    if (threadgroup_bytes > kMaxThreadgroupBytes) return "threadgroup memory exceeds 32 KiB";
    for (int i = kLanes; i < threadgroup_size; i += kLanes) {
      if (!wait_together(threads[i], threads[0])) return "simdgroups wait at different barriers";
    }
  } while (threads[0].wait != Wait::kEnd);
  return nullptr;
}

// A grid of x * y * z threadgroups, each a line of `size` threads.
extern "C" __attribute__((visibility("default"))) const char* run_grid(void* const* arguments,
                                                                       unsigned x, unsigned y,
                                                                       unsigned z, int size,
                                                                       bool backward) {
  if (size % kLanes || size > kMaxThreads) return "a threadgroup must be 1 to 8 whole simdgroups";
  buffers = arguments;
  threadgroup_size = size;
  const unsigned long count = 1ul * x * y * z;
  for (unsigned long done = 0; done < count; ++done) {
    const unsigned long i = backward ? count - 1 - done : done;
    threadgroup_place = {unsigned(i % x), unsigned(i / x % y), unsigned(i / x / y)};
    if (const char* fault = run_threadgroup(backward)) return fault;
  }
  return nullptr;
}

}  // namespace shim
