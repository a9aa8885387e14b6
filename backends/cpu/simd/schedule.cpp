// Cuts a problem into tasks, and runs them on the thread pool.
#include <memory>

#include "problem.h"

namespace anyattn {
namespace {

// A task's queries and sums should stay in a core's L2 cache while K and V stream past them.
constexpr int64_t kTaskStateBytes = 384 << 10;
// The derivatives keep more a row, and a second visit to the keys costs them more.
constexpr int64_t kDerivativeStateBytes = 576 << 10;
constexpr int64_t kMaxTaskRows = 768;
// With fewer tasks than this, the last to finish would leave the other threads idle too long.
constexpr int64_t kTasksPerThread = 8;
constexpr int64_t kMinSplitKeys = 4 * kTileKeys;
// Multiply-adds that pay for waking one more thread.
constexpr double kWorkPerThread = 1 << 19;
constexpr int64_t kRowTaskElements = 1 << 16;
constexpr size_t kLineFloats = 16;

// How a problem is cut into tasks.
struct Schedule {
  const Kernel* kernel;
  int threads;
  int64_t task_rows;
  int64_t chunks;  // tasks along the rows of one head
  int64_t splits;  // tasks along the keys of one chunk
};

int useful_threads(const Problem& p, int threads) {
  // Reading a key takes as long as multiplying it with about 8 rows.
  const double work = 1.0 * p.batch * p.kv_heads * (p.queries * p.group + 8) * p.keys_in_sight *
                      (p.head_dim + p.value_dim + 1);
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));
}

// Cuts a head's rows into at least `least` chunks of whole blocks, each of `fitting` rows at most.
void cut_rows(Schedule& schedule, const Problem& p, const Build& build, int64_t fitting,
              int64_t least) {
  const int64_t rows = p.queries * p.group, blocks = ceil_div(rows, build.block_rows);
  const int64_t each = std::max<int64_t>(std::min(kMaxTaskRows, fitting) / build.block_rows, 1);
  schedule.task_rows = ceil_div(blocks, std::max(ceil_div(blocks, each), least)) * build.block_rows;
  schedule.chunks = ceil_div(rows, schedule.task_rows);
}

Schedule derivative_schedule(const Problem& p, const Build& build, const Kernel& kernel,
                             int64_t heads, int threads) {
  Schedule schedule{&kernel, useful_threads(p, threads), 0, 1, 1};
  const int64_t row_bytes = 4 * (3 * p.head_dim + 2 * p.value_dim + 1);
  const int64_t wanted = schedule.threads == 1 ? 1 : schedule.threads * kTasksPerThread;
  cut_rows(schedule, p, build, kDerivativeStateBytes / row_bytes, ceil_div(wanted, heads));
  return schedule;
}

Schedule make_schedule(const Problem& p, const Build& build, int threads) {
  const int64_t heads = p.batch * p.kv_heads, rows = p.queries * p.group, keys = p.keys_in_sight;
  threads = useful_threads(p, threads);
  const int64_t wanted = threads == 1 ? 1 : threads * kTasksPerThread;

  Schedule schedule{&build.decode, threads, rows, 1, 1};
  if (rows > build.decode_rows) {
    const int64_t blocks = ceil_div(rows, build.block_rows);
    // Every chunk reads K and V again. So where there are keys enough to split, chunks stay big.
    const int64_t most = keys >= wanted * kMinSplitKeys ? ceil_div(blocks, 4) : blocks;
    schedule.kernel = &build.prefill;
    cut_rows(schedule, p, build, kTaskStateBytes / (4 * (p.head_dim + p.value_dim + 1)),
             std::min(most, ceil_div(wanted, heads)));
  }
  schedule.splits =
      std::clamp<int64_t>(keys / kMinSplitKeys, 1, ceil_div(wanted, heads * schedule.chunks));
  return schedule;
}

// `rows` is 0 where a ragged batch has only padding.
Task make_task(const Problem& p, const Schedule& schedule, int64_t index, float* partials) {
  const int64_t split = index % schedule.splits, head = index / schedule.splits / schedule.chunks;
  // Under a causal mask the last rows have the most keys, so they start first.
  const int64_t chunk = schedule.chunks - 1 - index / schedule.splits % schedule.chunks;
  const int64_t first_row = chunk * schedule.task_rows;
  Task task{};
  task.batch = head / p.kv_heads, task.kv_head = head % p.kv_heads;
  task.first_query = first_row / p.group, task.first_member = first_row % p.group;
  const Sequence& sequence = p.sequences[task.batch];
  const int64_t stop_row = std::min(first_row + schedule.task_rows, sequence.queries * p.group);
  if (stop_row <= first_row) return task;
  task.rows = static_cast<int>(stop_row - first_row);

  const auto key = [&, positions = p.positions_of(task.batch)](int64_t position) {
    return positions ? count_before(positions, sequence.keys, position)
                     : std::clamp<int64_t>(position, 0, sequence.keys);
  };
  const int64_t first = key(sequence.offset + task.first_query - p.left);
  const int64_t stop = key(sequence.offset + (stop_row - 1) / p.group + p.right + 1);
  const int64_t share = round_up(ceil_div(stop - first, schedule.splits), kTileKeys);
  task.first_key = std::min(stop, first + split * share);
  task.stop_key = std::min(stop, task.first_key + share);
  if (partials) task.partial = partials + index * schedule.task_rows * partial_floats(p.value_dim);
  return task;
}

// Queries past a row's length give 0, with an lse of -inf.
void write_padding(const Problem& p) {
  const float minus_infinity = -INFINITY;
  for (int64_t b = 0; b < p.batch; ++b)
    for (int64_t i = p.sequences[b].queries; i < p.queries; ++i)
      for (int64_t head = 0; head < p.kv_heads * p.group; ++head) {
        std::memset(p.out.at(b, head, i), 0, p.value_dim * item_size(p.out.dtype));
        if (p.lse) std::memcpy(p.lse.at(b, head, i), &minus_infinity, sizeof(float));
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
  Memory(const Problem& p, const Schedule& schedule, int64_t tasks, size_t extra = 0)
      : Memory(std::min<int64_t>(schedule.threads, tasks),
               schedule.kernel->scratch_floats(p, schedule.task_rows), extra) {}

  float* scratch(size_t index) const { return aligned(floats_.get()) + index * worker_floats_; }
  float* extra() const { return scratch(workers_); }

 private:
  const size_t workers_, worker_floats_;
  const std::unique_ptr<float[]> floats_;
};

bool run_tasks(const Problem& p, const Schedule& schedule, int64_t count, const Memory& memory,
               float* partials, const InterruptCheck& interrupted) {
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    const Task task = make_task(p, schedule, index, partials);
    if (task.rows) schedule.kernel->run(p, task, memory.scratch(worker), stop_check);
  };
  return parallel_for(count, schedule.threads, std::cref(run_task), interrupted);
}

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
  const Schedule schedule = make_schedule(p, build, threads);
  const int64_t count = p.batch * p.kv_heads * schedule.chunks * schedule.splits;
  const size_t task_floats =
      schedule.splits > 1 ? schedule.task_rows * partial_floats(p.value_dim) : 0;
  const Memory memory(p, schedule, count, count * task_floats);
  float* const partials = task_floats ? memory.extra() : nullptr;
  if (!run_tasks(p, schedule, count, memory, partials, interrupted)) return false;

  for (int64_t index = 0; partials && index < count; index += schedule.splits)
    build.merge(p, make_task(p, schedule, index, partials), schedule.splits, task_floats);
  write_padding(p);
  return true;
}

bool attend_jvp(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  if (is_empty(p)) return true;
  const Schedule schedule = derivative_schedule(p, build, build.jvp, p.batch * p.kv_heads, threads);
  const int64_t count = p.batch * p.kv_heads * schedule.chunks;
  return run_tasks(p, schedule, count, Memory(p, schedule, count), nullptr, interrupted);
}

bool attend_vjp(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  if (is_empty(p) || p.head_count == 0) return true;
  const Schedule schedule = derivative_schedule(p, build, build.vjp, p.head_count, threads);
  const int64_t count = p.head_count * schedule.chunks;
  const Memory memory(p, schedule, count);
  std::vector<std::atomic<int64_t>> finished(count);

  // A task waits only for one that started before it. Threads seldom wait at all, because tasks
  // that start together belong to different heads, as far as there are heads enough.
  const auto run_task = [&](int64_t order, int worker, StopCheck& stop_check) {
    const int64_t first = order / (schedule.threads * schedule.chunks) * schedule.threads;
    const int64_t heads = std::min<int64_t>(schedule.threads, p.head_count - first);
    const int64_t within = order - first * schedule.chunks, chunk = within / heads;
    const int64_t index = (first + within % heads) * schedule.chunks + chunk;
    Task task = make_task(p, schedule, p.first_head * schedule.chunks + index, nullptr);
    task.turn = {chunk ? &finished[index - 1] : nullptr, &finished[index]};
    if (!task.rows) return task.turn.pass(p.keys);  // Padding comes before a head's real rows.
    schedule.kernel->run(p, task, memory.scratch(worker), stop_check);
    // Later tasks have earlier rows, so none reaches past this one's keys.
    task.turn.wait_for(task.stop_key, stop_check);
    task.turn.pass(task.stop_key);
  };
  return parallel_for(count, schedule.threads, std::cref(run_task), interrupted);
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
