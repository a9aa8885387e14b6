// Cuts the layers into tasks, and runs them on the thread pool.
#include "../threads/denormals.h"
#include "problems.h"

namespace anyattn {
namespace {

constexpr int64_t kTaskElements = 1 << 15;

// Joins the axes that every operand steps through evenly, so that rows are as long as can be.
void join_axes(Elementwise& p) {
  int inner = 3;
  for (int axis = 2; axis >= 0; --axis) {
    const int64_t size = std::exchange(p.shape[axis], 1);
    const auto continues = [&](const View& view) {
      return view.strides[axis] == view.strides[inner] * p.shape[inner];
    };
    if (size == 1 || (continues(p.x) && continues(p.other))) {
      p.shape[inner] *= size;
      continue;
    }
    inner -= p.shape[inner] > 1;
    p.shape[inner] = size;
    for (View* view : {&p.x, &p.other}) view->strides[inner] = view->strides[axis];
  }
}

bool is_empty(const int64_t (&shape)[4]) { return std::find(shape, shape + 4, 0) != shape + 4; }

// A strip of columns stays in L2, and is narrow enough to leave work for every thread.
bool map_columns(const RowOp& p, const LayerBuild& build, int threads,
                 const InterruptCheck& interrupted) {
  constexpr int64_t kStripFloats = 1 << 17;
  const int64_t outers = p.shape[0] * p.shape[1], items = p.shape[2];
  const int64_t shared = ceil_div(p.shape[3], ceil_div(threads, outers));
  const int64_t width =
      round_up(std::min({ceil_div(kStripFloats, items), shared, int64_t{256}}), 16);
  const int64_t strips = ceil_div(p.shape[3], width);
  return in_ranges(outers * strips, items * width, items * RowOp::pitch(width), threads,
                   interrupted, [&](int64_t first, int64_t stop, float* scratch) {
                     for (int64_t i = first; i < stop; ++i)
                       build.columns(p, i / strips, i % strips * width, width, scratch);
                   });
}

// Every task converts its rows of x and transposes its part of the weight, so tasks are as large as
// leaves each thread several.
bool linear_by_blocks(const Linear& p, const LinearKernel& kernel, int threads,
                      const InterruptCheck& interrupted) {
  constexpr int64_t kWholeRowFloats = 3 << 15;  // The invariant kernel keeps whole rows in L2.
  const int64_t fitting = p.is_invariant ? kWholeRowFloats / (p.inputs + 1) : LinearTask::kMaxRows;
  const int64_t most = std::clamp<int64_t>(fitting, 24, LinearTask::kMaxRows);
  const int64_t wanted = threads == 1 ? 1 : threads * kTasksPerThread / 2;
  const int64_t rows = round_up(ceil_div(p.rows, ceil_div(p.rows, most)), p.is_invariant ? 6 : 8);
  const int64_t down = ceil_div(p.rows, rows);
  const int64_t cuts =
      std::max(ceil_div(p.outputs, LinearTask::kMaxOutputs), ceil_div(wanted, down));
  const int64_t outputs = round_up(ceil_div(p.outputs, cuts), kernel.outputs_together);
  const int64_t across = ceil_div(p.outputs, outputs), count = down * across;
  const Memory memory(std::min<int64_t>(threads, count),
                      kernel.scratch_floats(p, {0, rows, 0, outputs, rows}));
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    const int64_t row = index / across * rows, output = index % across * outputs;
    const LinearTask task{row, std::min(rows, p.rows - row), output,
                          std::min(outputs, p.outputs - output), rows};
    kernel.run(p, task, memory.scratch(worker), stop_check);
  };
  return parallel_for(count, threads, std::cref(run_task), interrupted);
}

bool has_packed_pairs(const Linear& p) {
  return p.x.dtype == Dtype::kBFloat16 && p.weight.dtype == Dtype::kBFloat16 && p.inputs % 2 == 0 &&
         p.x.strides[3] == 2;
}

// The kernel then moves pairs of bfloat16 about as if they were floats.
Linear as_pairs(Linear p) {
  p.inputs /= 2;
  for (View* view : {&p.x, &p.weight}) view->dtype = Dtype::kFloat32, view->strides[3] = 4;
  return p;
}

// A thread reads memory fastest in long runs, so the first tasks are large, and they shrink so
// that the threads finish together.
bool linear_of_few_rows(const Linear& p, const LayerBuild& build, int threads,
                        const InterruptCheck& interrupted) {
  const Memory memory(1, p.rows * p.padded_inputs());
  float* const x = memory.scratch(0);
  build.widen_rows(p, x);
  std::vector<int64_t> bounds{0};
  bounds.reserve(4 * threads + 1);
  for (int64_t done = 0; done < p.outputs;) {
    const int64_t share = threads == 1 ? p.outputs : ceil_div(3 * (p.outputs - done), 4 * threads);
    for (int i = 0; i < threads && done < p.outputs; ++i)
      bounds.push_back(done = std::min(p.outputs, done + round_up(share, Linear::kBlockOutputs)));
  }
  const auto run_task = [&](int64_t index, int, StopCheck&) {
    build.linear(p, x, bounds[index], bounds[index + 1]);
  };
  const Span weight{reinterpret_cast<uintptr_t>(p.weight.data), p.outputs * p.weight.strides[2]};
  return parallel_for(bounds.size() - 1, threads, std::cref(run_task), interrupted, weight);
}

}  // namespace

bool linear(const Linear& p, const LayerBuild& build, int threads, InterruptCheck interrupted) {
  if (p.outputs == 0) return true;
  const double work =
      (p.rows + 16.0) * p.inputs * p.outputs;  // Reading a weight costs 16 products.
  threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));
  if (p.rows <= Linear::kFewRows) return linear_of_few_rows(p, build, threads, interrupted);
  if (p.is_invariant) return linear_by_blocks(p, build.invariant_linear, threads, interrupted);
  if (build.pair_products && has_packed_pairs(p))
    return linear_by_blocks(as_pairs(p), build.pair_products->linear, threads, interrupted);
  return linear_by_blocks(p, build.products.linear, threads, interrupted);
}

bool in_ranges(int64_t count, int64_t elements_each, int64_t scratch_floats, int threads,
               const InterruptCheck& interrupted, const RangeBody& body) {
  const int64_t each = ceil_div(kTaskElements, elements_each), tasks = ceil_div(count, each);
  const Memory memory(std::min<int64_t>(threads, tasks), scratch_floats);
  const auto run_task = [&](int64_t index, int worker, StopCheck&) {
    body(index * each, std::min(count, (index + 1) * each), memory.scratch(worker));
  };
  return parallel_for(tasks, threads, std::cref(run_task), interrupted);
}

bool map_elements(Elementwise p, const LayerBuild& build, int threads, InterruptCheck interrupted) {
  if (is_empty(p.shape)) return true;
  join_axes(p);
  const int64_t count = p.shape[0] * p.shape[1] * p.shape[2] * p.shape[3];
  const auto run_task = [&](int64_t index, int, StopCheck&) {
    const FlushDenormals flush(false);  // Arithmetic gives what NumPy does on smaller arrays.
    build.elementwise(p, index * kTaskElements, std::min(count, (index + 1) * kTaskElements));
  };
  return parallel_for(ceil_div(count, kTaskElements), threads, std::cref(run_task), interrupted);
}

bool map_rows(const RowOp& p, const LayerBuild& build, int threads, InterruptCheck interrupted) {
  if (is_empty(p.shape)) return true;
  if (p.down_columns) return map_columns(p, build, threads, interrupted);
  const int64_t rows = p.shape[0] * p.shape[1] * p.shape[2], dim = p.shape[3];
  return in_ranges(
      rows, dim, 4 * round_up(dim, 16), threads, interrupted,
      [&](int64_t first, int64_t stop, float* scratch) { build.rows(p, first, stop, scratch); });
}

bool rope(RowOp p, const Angles& angles, const LayerBuild& build, int threads,
          InterruptCheck interrupted) {
  if (is_empty(p.shape)) return true;
  const int64_t rows = angles.lines * angles.length, row_bytes = 2 * p.pairs * sizeof(float);
  const Memory memory(1, 2 * rows * p.pairs);
  float* const table = memory.scratch(0);
  p.first = {reinterpret_cast<char*>(table),
             Dtype::kFloat32,
             {angles.lines > 1 ? angles.length * row_bytes : 0, 0, row_bytes, sizeof(float)}};
  p.second = p.first, p.second.data += row_bytes / 2;
  const auto find = [&](int64_t first, int64_t stop, float*) {
    build.angles(angles, first, stop, table);
  };
  return in_ranges(rows, 8 * p.pairs + 1, 0, threads, interrupted, std::cref(find)) &&
         map_rows(p, build, threads, interrupted);
}

bool write_cache(const CacheWrite& p, const LayerBuild& build, int threads,
                 InterruptCheck interrupted) {
  const int64_t dims = p.sides[0].dim + p.sides[1].dim;
  const auto write = [&](int64_t first, int64_t stop, float* scratch) {
    const FlushDenormals flush(false);  // A scale may be denormal.
    build.write_tokens(p, first, stop, scratch);
  };
  return in_ranges(p.shape[0] * p.shape[1] * p.shape[2], dims + 1, 2 * round_up(dims, 16), threads,
                   interrupted, std::cref(write));
}

bool merge(const Merge& p, const LayerBuild& build, int threads, InterruptCheck interrupted) {
  const int64_t rows = p.shape[0] * p.shape[1] * p.shape[2], dim = p.shape[3];
  return in_ranges(
      rows, dim + 32, 2 * round_up(dim, 16), threads, interrupted,
      [&](int64_t first, int64_t stop, float* scratch) { build.merge(p, first, stop, scratch); });
}

bool top_k(const TopK& p, const LayerBuild& build, int threads, InterruptCheck interrupted) {
  if (is_empty(p.shape) || p.k == 0) return true;
  const int64_t rows = p.shape[0] * p.shape[1] * p.shape[2];
  return in_ranges(
      rows, p.shape[3], 2 * p.candidates(), threads, interrupted,
      [&](int64_t first, int64_t stop, float* scratch) { build.top_k(p, first, stop, scratch); });
}

}  // namespace anyattn
