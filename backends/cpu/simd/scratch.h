// The memory that tasks work in.
#pragma once

#include <memory>

#include "views.h"

namespace anyattn {

// Each thread's scratch, then `extra` floats. All is taken before the tasks, so that none can fail.
class Memory {
 public:
  Memory(size_t workers, size_t worker_floats, size_t extra = 0)
      : workers_(workers),
        worker_floats_(round_up(worker_floats, kLineFloats)),
        floats_(new float[kLineFloats + workers_ * worker_floats_ + extra]) {}

  float* scratch(size_t index) const { return aligned(floats_.get()) + index * worker_floats_; }
  float* extra() const { return scratch(workers_); }

 private:
  static constexpr size_t kLineFloats = 16;
  static float* aligned(float* x) {
    return x + -(reinterpret_cast<uintptr_t>(x) / 4) % kLineFloats;
  }

  const size_t workers_, worker_floats_;
  const std::unique_ptr<float[]> floats_;
};

// Hands out pieces of a task's scratch memory, each on cache lines of its own. With no memory, it
// measures what would be needed.
struct Scratch {
  float* memory;
  size_t used = 0;

  float* take(int64_t floats) {
    float* piece = memory ? memory + used : nullptr;
    used += round_up(floats, 16);
    return piece;
  }
};

}  // namespace anyattn
