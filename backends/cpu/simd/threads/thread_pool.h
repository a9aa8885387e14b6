// Threads that help any caller with its tasks. Safe to use from many threads and after fork.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <vector>

#include "read_ahead.h"

namespace anyattn {

// With fewer tasks than this, the last to finish would leave the other threads idle too long.
constexpr int64_t kTasksPerThread = 8;
// Multiply-adds that pay for waking one more thread.
constexpr double kWorkPerThread = 1 << 19;

// Called now and then, on the calling thread only. True stops the work.
using InterruptCheck = std::function<bool()>;

// Lets a long task notice that it should stop.
class StopCheck {
 public:
  StopCheck(std::atomic<bool>& stop, const InterruptCheck* check) : stop_(stop), check_(check) {}

  // Cheap enough to call for every tile.
  bool stopped() {
    if (check_ && ++calls_ % 16 == 0) poll();
    return stop_.load(std::memory_order_relaxed);
  }
  void poll();

 private:
  std::atomic<bool>& stop_;
  const InterruptCheck* check_;
  unsigned calls_ = 0;
  std::chrono::steady_clock::time_point next_check_{};
};

// `worker` is below `threads`, and no two threads have the same one.
using TaskBody = std::function<void(int64_t task, int worker, StopCheck&)>;

// Runs tasks 0 to count - 1, starting them in order, with denormal results flushed to zero.
// Returns false if interrupted. `streamed` is a weight that the tasks read once, if there is one.
bool parallel_for(int64_t count, int threads, const TaskBody&, const InterruptCheck&,
                  Span streamed = {});

// On Linux, workers that start later in this process run on these cores. With none, they inherit
// those of the thread that starts them.
void set_worker_cores(std::vector<int> cores);

}  // namespace anyattn
