// Cuts a problem into tasks, and runs them on the thread pool.
#include <memory>

#include "problem.h"

namespace anyattn {
namespace {

// A task's queries and sums should stay in a core's L2 cache while K and V stream past them.
constexpr int64_t kTaskStateBytes = 384 << 10;
constexpr int64_t kMaxTaskRows = 768;
// With fewer tasks than this, the last to finish would leave the other threads idle too long.
constexpr int64_t kTasksPerThread = 8;
constexpr int64_t kMinSplitKeys = 4 * kTileKeys;
// Multiply-adds that pay for waking one more thread.
constexpr double kWorkPerThread = 1 << 19;
constexpr size_t kLineFloats = 16;

struct Plan {
  const Kernel* kernel;
  int threads;
  int64_t task_rows;
  int64_t chunks;  // tasks along the rows of one head
  int64_t splits;  // tasks along the keys of one chunk
};

Plan make_plan(const Problem& p, const Build& build, int threads) {
  const int64_t heads = p.batch * p.kv_heads, rows = p.queries * p.group;
  const int64_t dims = p.head_dim + p.value_dim + 1;
  const int64_t keys = std::min(p.keys, p.left + p.right + p.queries);
  // Reading a key takes as long as multiplying it with about 8 rows.
  const double work = 1.0 * heads * (rows + 8) * keys * dims;
  threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));
  const int64_t wanted = threads == 1 ? 1 : threads * kTasksPerThread;

  Plan plan{&build.decode, threads, rows, 1, 1};
  if (rows > build.decode_rows) {
    const int64_t blocks = ceil_div(rows, build.block_rows);
    const int64_t fitting = std::min(kMaxTaskRows, kTaskStateBytes / (4 * dims)) / build.block_rows;
    // Every chunk reads K and V again. So where there are keys enough to split, chunks stay big.
    const int64_t most = keys >= wanted * kMinSplitKeys ? ceil_div(blocks, 4) : blocks;
    const int64_t chunks = std::max(ceil_div(blocks, std::max<int64_t>(fitting, 1)),
                                    std::min(most, ceil_div(wanted, heads)));
    plan.kernel = &build.prefill;
    plan.task_rows = ceil_div(blocks, chunks) * build.block_rows;
    plan.chunks = ceil_div(rows, plan.task_rows);
  }
  plan.splits = std::clamp<int64_t>(keys / kMinSplitKeys, 1, ceil_div(wanted, heads * plan.chunks));
  return plan;
}

// `rows` is 0 where a ragged batch has only padding.
Task make_task(const Problem& p, const Plan& plan, int64_t index, float* partials) {
  const int64_t split = index % plan.splits, head = index / plan.splits / plan.chunks;
  // Under a causal mask the last rows have the most keys, so they start first.
  const int64_t chunk = plan.chunks - 1 - index / plan.splits % plan.chunks;
  const int64_t first_row = chunk * plan.task_rows;
  Task task{};
  task.batch = head / p.kv_heads, task.kv_head = head % p.kv_heads;
  task.first_query = first_row / p.group, task.first_member = first_row % p.group;
  const Sequence& sequence = p.sequences[task.batch];
  const int64_t stop_row = std::min(first_row + plan.task_rows, sequence.queries * p.group);
  if (stop_row <= first_row) return task;
  task.rows = static_cast<int>(stop_row - first_row);

  const auto key = [&, positions = p.positions_of(task.batch)](int64_t position) {
    return positions ? count_before(positions, sequence.keys, position)
                     : std::clamp<int64_t>(position, 0, sequence.keys);
  };
  const int64_t first = key(sequence.offset + task.first_query - p.left);
  const int64_t stop = key(sequence.offset + (stop_row - 1) / p.group + p.right + 1);
  const int64_t share = round_up(ceil_div(stop - first, plan.splits), kTileKeys);
  task.first_key = std::min(stop, first + split * share);
  task.stop_key = std::min(stop, task.first_key + share);
  if (partials) task.partial = partials + index * plan.task_rows * partial_floats(p.value_dim);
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

}  // namespace

bool attend(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  if (p.batch == 0 || p.group == 0 || p.queries == 0) return true;
  const Plan plan = make_plan(p, build, threads);
  const int64_t count = p.batch * p.kv_heads * plan.chunks * plan.splits;

  // All memory is taken here, so that no task can fail.
  const size_t seats = std::min<int64_t>(plan.threads, count);
  const size_t seat_floats = round_up(plan.kernel->scratch_floats(p, plan.task_rows), kLineFloats);
  const size_t task_floats = plan.splits > 1 ? plan.task_rows * partial_floats(p.value_dim) : 0;
  const std::unique_ptr<float[]> memory(
      new float[kLineFloats + seats * seat_floats + count * task_floats]);
  float* const scratch =
      memory.get() + -(reinterpret_cast<uintptr_t>(memory.get()) / 4) % kLineFloats;
  float* const partials = task_floats ? scratch + seats * seat_floats : nullptr;

  const auto run_task = [&](int64_t index, int seat, Pulse& pulse) {
    const Task task = make_task(p, plan, index, partials);
    if (task.rows) plan.kernel->run(p, task, scratch + seat * seat_floats, pulse);
  };
  if (!parallel_for(count, plan.threads, std::cref(run_task), interrupted)) return false;

  for (int64_t index = 0; partials && index < count; index += plan.splits)
    build.merge(p, make_task(p, plan, index, partials), plan.splits, task_floats);
  write_padding(p);
  return true;
}

}  // namespace anyattn
