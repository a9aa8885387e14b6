// Cuts a problem into tasks, and runs them on the thread pool.
#include <memory>

#include "attention_schedule.h"
#include "problem.h"

namespace anyattn {
namespace {

constexpr int64_t kRowTaskElements = 1 << 16;
constexpr size_t kLineFloats = 16;

// Queries that belong to no sequence give 0, with an lse of -inf.
void write_padding(const Problem& p) {
  const float minus_infinity = -INFINITY;
  for (int64_t line = 0; line < p.batch; ++line) {
    int64_t used = 0;
    if (!p.sequences.empty()) {
      const Sequence& last = p.is_packed ? p.sequences.back() : p.sequences[line];
      used = last.query_start + last.queries;
    }
    for (int64_t i = used; i < p.queries; ++i)
      for (int64_t head = 0; head < p.kv_heads * p.group; ++head) {
        std::memset(p.out.at(line, head, i), 0, p.value_dim * item_size(p.out.dtype));
        if (p.lse) std::memcpy(p.lse.at(line, head, i), &minus_infinity, sizeof(float));
      }
  }
}

float* aligned(float* x) { return x + -(reinterpret_cast<uintptr_t>(x) / 4) % kLineFloats; }

// Each thread's scratch, then `extra` floats. All is taken before the tasks, so that none can fail.
class Memory {
 public:
  Memory(size_t workers, size_t worker_floats, size_t extra = 0)
      : workers_(workers),
        worker_floats_(round_up(worker_floats, kLineFloats)),
        floats_(new float[kLineFloats + workers_ * worker_floats_ + extra]) {}
  explicit Memory(const AttentionSchedule& schedule)
      : Memory(std::min<int64_t>(schedule.threads(), schedule.tasks()), schedule.scratch_floats(),
               schedule.all_partial_floats()) {}

  float* scratch(size_t index) const { return aligned(floats_.get()) + index * worker_floats_; }
  float* extra() const { return scratch(workers_); }

 private:
  const size_t workers_, worker_floats_;
  const std::unique_ptr<float[]> floats_;
};

bool run_tasks(const Problem& p, const AttentionSchedule& schedule, const Memory& memory,
               const InterruptCheck& interrupted) {
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    const Cut& cut = schedule.cut_of(index);
    const Task task = schedule.task(cut, index - cut.first_task, memory.extra());
    cut.kernel->run(p, task, memory.scratch(worker), stop_check);
  };
  return parallel_for(schedule.tasks(), schedule.threads(), std::cref(run_task), interrupted);
}

// An order in which tasks that start together belong to different heads, as far as there are heads
// enough. A head's own tasks keep their order.
std::vector<int64_t> heads_interleaved(const AttentionSchedule& schedule) {
  std::vector<int64_t> order;
  order.reserve(schedule.tasks());
  std::vector<std::pair<int64_t, int64_t>> heads;  // each one's next task, and where its tasks stop
  for (int64_t next = 0; next < schedule.tasks() || !heads.empty();) {
    while (next < schedule.tasks() && heads.size() < static_cast<size_t>(schedule.threads())) {
      heads.emplace_back(next, next + schedule.cut_of(next).chunks);
      next = heads.back().second;
    }
    for (auto& head : heads) order.push_back(head.first++);
    const auto is_done = [](const auto& head) { return head.first == head.second; };
    heads.erase(std::remove_if(heads.begin(), heads.end(), is_done), heads.end());
  }
  return order;
}

// For tasks that add to sums of their head's keys. Each waits only for one that started before it.
bool run_in_turns(const Problem& p, const AttentionSchedule& schedule,
                  const InterruptCheck& interrupted) {
  const Memory memory(schedule);
  const std::vector<int64_t> order = heads_interleaved(schedule);
  std::vector<std::atomic<int64_t>> finished(schedule.tasks());
  const auto run_task = [&](int64_t place, int worker, StopCheck& stop_check) {
    const int64_t index = order[place];
    const Cut& cut = schedule.cut_of(index);
    Task task = schedule.task(cut, index - cut.first_task);
    const bool is_first = (index - cut.first_task) % cut.chunks == 0;
    task.turn = {is_first ? nullptr : &finished[index - 1], &finished[index]};
    cut.kernel->run(p, task, memory.scratch(worker), stop_check);
    // Later tasks have earlier rows, so none reaches past this one's keys.
    task.turn.wait_for(task.stop_key, stop_check);
    task.turn.pass(task.stop_key);
  };
  return parallel_for(schedule.tasks(), schedule.threads(), std::cref(run_task), interrupted);
}

int64_t derivative_row_floats(const Problem& p) { return 3 * p.head_dim + 2 * p.value_dim + 1; }

bool is_empty(const Problem& p) { return p.batch == 0 || p.group == 0 || p.queries == 0; }

// Every task converts its rows of x and transposes its part of the weight, so tasks are as large as
// leaves each thread several.
bool linear_by_blocks(const Linear& p, const Build& build, int threads,
                      const InterruptCheck& interrupted) {
  const int64_t wanted = threads == 1 ? 1 : threads * kTasksPerThread / 2;
  const int64_t rows = round_up(ceil_div(p.rows, ceil_div(p.rows, LinearTask::kMaxRows)), 8);
  const int64_t down = ceil_div(p.rows, rows);
  const int64_t cuts =
      std::max(ceil_div(p.outputs, LinearTask::kMaxOutputs), ceil_div(wanted, down));
  const int64_t outputs = round_up(ceil_div(p.outputs, cuts), build.block_rows);
  const int64_t across = ceil_div(p.outputs, outputs), count = down * across;
  const Memory memory(std::min<int64_t>(threads, count),
                      build.linear_scratch_floats(p, {0, rows, 0, outputs, rows}));
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    const int64_t row = index / across * rows, output = index % across * outputs;
    const LinearTask task{row, std::min(rows, p.rows - row), output,
                          std::min(outputs, p.outputs - output), rows};
    build.linear_block(p, task, memory.scratch(worker), stop_check);
  };
  return parallel_for(count, threads, std::cref(run_task), interrupted);
}

}  // namespace

bool attend(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  if (is_empty(p)) return true;
  const AttentionSchedule schedule(p, build, threads);
  const Memory memory(schedule);
  if (!run_tasks(p, schedule, memory, interrupted)) return false;

  for (const Cut& cut : schedule.cuts())
    for (int64_t index = 0; cut.splits > 1 && index < cut.tasks(); index += cut.splits)
      build.merge(p, schedule.task(cut, index, memory.extra()), cut.splits,
                  schedule.partial_floats_of(cut));
  write_padding(p);
  return true;
}

bool attend_jvp(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  const AttentionSchedule schedule(p, build, threads, build.jvp, derivative_row_floats(p));
  return run_tasks(p, schedule, Memory(schedule), interrupted);
}

bool attend_vjp(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  return run_in_turns(p, {p, build, threads, build.vjp, derivative_row_floats(p)}, interrupted);
}

bool attention_mass(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  return run_in_turns(p, {p, build, threads, build.mass, 2 * p.head_dim + 1}, interrupted);
}

bool linear(const Linear& p, const Build& build, int threads, InterruptCheck interrupted) {
  if (p.outputs == 0) return true;
  const double work = (p.rows + 8.0) * p.inputs * p.outputs;
  threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));
  if (p.rows > Linear::kFewRows) return linear_by_blocks(p, build, threads, interrupted);
  const Memory memory(1, p.rows * p.padded_inputs());
  float* const x = memory.scratch(0);
  build.widen_rows(p, x);
  const auto run_task = [&](int64_t index, int, StopCheck&) {
    build.linear(p, x, index * Linear::kTaskOutputs);
  };
  const int64_t count = ceil_div(p.outputs, Linear::kTaskOutputs);
  return parallel_for(count, threads, std::cref(run_task), interrupted);
}

bool map_rows(const RowOp& p, const Build& build, int threads, InterruptCheck interrupted) {
  if (std::find(p.shape, p.shape + 4, 0) != p.shape + 4) return true;
  const int64_t rows = p.shape[0] * p.shape[1] * p.shape[2];
  const int64_t each = ceil_div(kRowTaskElements, p.shape[3]);
  const auto run_task = [&](int64_t index, int, StopCheck&) {
    build.rows(p, index * each, std::min(rows, (index + 1) * each));
  };
  return parallel_for(ceil_div(rows, each), threads, std::cref(run_task), interrupted);
}

}  // namespace anyattn
