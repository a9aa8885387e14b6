#include "thread_pool.h"

#if !defined(_WIN32)
#include <pthread.h>
#include <sched.h>
#endif

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "denormals.h"

namespace anyattn {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kCheckInterval = std::chrono::milliseconds(50);
// Longer than Python takes between the calls of a decode step, so that no thread sleeps within one.
// Spinning much longer would take cores from BLAS.
constexpr auto kSpinTime = std::chrono::microseconds(300);

// Most waits end within this time, and a system call to yield would notice that a microsecond late.
constexpr auto kBusyTime = std::chrono::microseconds(25);

inline void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

template <class Condition>
void spin_until(Condition done) {
  if (done()) return;
  const auto start = Clock::now();
  for (Clock::duration waited{}; !done() && waited < kSpinTime; waited = Clock::now() - start)
    waited < kBusyTime ? relax() : std::this_thread::yield();
}

void move_to([[maybe_unused]] std::thread& thread, [[maybe_unused]] const std::vector<int>& cores) {
#if defined(__linux__) && !defined(__ANDROID__)
  if (cores.empty()) return;
  std::vector<cpu_set_t> sets(*std::max_element(cores.begin(), cores.end()) / CPU_SETSIZE + 1);
  for (const int core : cores) CPU_SET(core % CPU_SETSIZE, &sets[core / CPU_SETSIZE]);
  pthread_setaffinity_np(thread.native_handle(), sets.size() * sizeof(cpu_set_t), sets.data());
#endif
}

// The mutex is held for far less time than it takes to sleep on it and be woken.
class SpinningMutex : public std::mutex {
 public:
  std::unique_lock<std::mutex> locked() {
    for (int tries = 0; tries < 200; ++tries)
      if (try_lock()) return {*this, std::adopt_lock};
    return std::unique_lock<std::mutex>(*this);
  }
};

struct Job {
  const TaskBody& body;
  const int64_t count;
  const int workers;
  int workers_joined = 1;  // The caller is worker 0.
  std::atomic<int> helpers{0};
  std::atomic<int64_t> next{0};
  std::atomic<bool> stop{false};

  void work(int worker, StopCheck& stop_check) {
    const FlushDenormals flush(true);
    for (int64_t task; !stop_check.stopped() && (task = next++) < count;)
      body(task, worker, stop_check);
  }
};

// A caller works on its own job and waits only for helpers that have joined it, so it never
// depends on a thread that is busy elsewhere or slow to wake.
class Pool {
 public:
  void set_cores(std::vector<int> cores) {
    const auto lock = mutex_.locked();
    cores_ = std::move(cores);
  }

  void open(Job& job, Span streamed) {
    const auto lock = mutex_.locked();
    try {
      for (; workers_ < job.workers - 1; ++workers_) {
        std::thread worker([this, number = workers_] { serve(number); });
        move_to(worker, cores_);
        worker.detach();
      }
    } catch (const std::system_error&) {
      // At the limit of threads, those that we have do the work.
    }
    if (streamed.bytes > 0) reading_order_.add(streamed);
    open_.push_back(&job);
    ++openings_;
    for (int worker = 1; worker < job.workers; ++worker) opened_.notify_one();
  }

  void close(Job& job, StopCheck& stop_check) {
    auto lock = mutex_.locked();
    open_.erase(std::remove(open_.begin(), open_.end(), &job), open_.end());
    const auto finished = [&] { return job.helpers == 0; };
    lock.unlock();
    spin_until(finished);
    while (!finished()) {
      stop_check.poll();
      lock.lock();
      left_.wait_for(lock, kCheckInterval, finished);
      lock.unlock();
    }
  }

 private:
  void serve(int number) {
    auto lock = mutex_.locked();
    for (;;) {
      opened_.wait(lock, [&] { return !open_.empty(); });
      Job& job = *open_.front();
      const int worker = job.workers_joined++;
      if (job.workers_joined == job.workers) open_.erase(open_.begin());
      ++job.helpers;
      lock.unlock();

      StopCheck stop_check(job.stop, nullptr);
      job.work(worker, stop_check);

      lock = mutex_.locked();
      --job.helpers;  // The job may be gone from here on.
      left_.notify_all();
      if (open_.empty()) {
        const uint64_t seen = openings_;
        const auto is_wanted = [&] { return openings_ != seen; };
        const auto forecast = reading_order_.forecast();
        const int workers = workers_;
        lock.unlock();
        read_ahead(forecast, number, workers, is_wanted);
        spin_until(is_wanted);
        lock = mutex_.locked();
      }
    }
  }

  SpinningMutex mutex_;
  std::condition_variable opened_, left_;
  std::vector<Job*> open_;  // jobs that want more workers
  std::atomic<uint64_t> openings_{0};
  ReadingOrder reading_order_;
  int workers_ = 0;
  std::vector<int> cores_;
};

// Never destroyed, as its threads run until the process ends. A forked child has none of those
// threads, and maybe a locked mutex, so it starts on a new pool.
Pool* pool = new Pool;
#if !defined(_WIN32)
[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif

}  // namespace

void StopCheck::poll() {
  if (!check_ || stop_) return;
  const auto now = Clock::now();
  if (next_check_ == Clock::time_point{}) next_check_ = now + kCheckInterval;
  if (now < next_check_) return;
  const FlushDenormals flush(false);  // The check runs Python's signal handlers.
  if ((*check_)()) stop_ = true;
  next_check_ = Clock::now() + kCheckInterval;
}

void set_worker_cores(std::vector<int> cores) { pool->set_cores(std::move(cores)); }

bool parallel_for(int64_t count, int threads, const TaskBody& body, const InterruptCheck& check,
                  Span streamed) {
  Job job{body, count, static_cast<int>(std::min<int64_t>(threads, count))};
  StopCheck stop_check(job.stop, check ? &check : nullptr);
  if (job.workers > 1) pool->open(job, streamed);
  job.work(0, stop_check);
  if (job.workers > 1) pool->close(job, stop_check);
  return !job.stop;
}

}  // namespace anyattn
