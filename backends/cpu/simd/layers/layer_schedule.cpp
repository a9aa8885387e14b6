// Cuts the layers into tasks, and runs them on the thread pool.
#include "problems.h"

namespace anyattn {
namespace {

constexpr int64_t kRowTaskElements = 1 << 16;

// Every task converts its rows of x and transposes its part of the weight, so tasks are as large as
// leaves each thread several.
bool linear_by_blocks(const Linear& p, const LayerBuild& build, int threads,
                      const InterruptCheck& interrupted) {
  const int64_t wanted = threads == 1 ? 1 : threads * kTasksPerThread / 2;
  const int64_t rows = round_up(ceil_div(p.rows, ceil_div(p.rows, LinearTask::kMaxRows)), 8);
  const int64_t down = ceil_div(p.rows, rows);
  const int64_t cuts =
      std::max(ceil_div(p.outputs, LinearTask::kMaxOutputs), ceil_div(wanted, down));
  const int64_t outputs = round_up(ceil_div(p.outputs, cuts), build.panel_outputs);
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

bool linear(const Linear& p, const LayerBuild& build, int threads, InterruptCheck interrupted) {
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

bool map_rows(const RowOp& p, const LayerBuild& build, int threads, InterruptCheck interrupted) {
  if (std::find(p.shape, p.shape + 4, 0) != p.shape + 4) return true;
  const int64_t rows = p.shape[0] * p.shape[1] * p.shape[2];
  const int64_t each = ceil_div(kRowTaskElements, p.shape[3]);
  const auto run_task = [&](int64_t index, int, StopCheck&) {
    build.rows(p, index * each, std::min(rows, (index + 1) * each));
  };
  return parallel_for(ceil_div(rows, each), threads, std::cref(run_task), interrupted);
}

}  // namespace anyattn
