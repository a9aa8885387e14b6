// Cuts pooling and convolution into tasks, and runs them on the thread pool.
#include "problems.h"

namespace anyattn {
namespace {

// Equal parts of `size`, with at most `most` in each.
int64_t part_of(int64_t size, int64_t most) {
  return ceil_div(size, ceil_div(size, std::max<int64_t>(most, 1)));
}

// The remainders by the stride that an axis's taps leave, in order.
std::vector<int64_t> remainders(const Windows& p, int axis) {
  std::vector<int64_t> found;
  for (int64_t tap = 0; tap < p.kernel[axis]; ++tap) {
    const int64_t remainder = tap * p.dilation[axis] % p.stride[axis];
    if (tap && !remainder) break;  // From here on they repeat.
    found.push_back(remainder);
  }
  return found;
}

}  // namespace

ConvolutionPlan::ConvolutionPlan(const Convolution& p, int terms)
    : problem(p), channels(ceil_div(p.group_inputs, terms)) {
  const auto reach = [&](int axis, int64_t tap) { return tap * p.dilation[axis] / p.stride[axis]; };
  pitch = p.out[1] + reach(1, p.kernel[1] - 1);
  extra_rows = reach(0, p.kernel[0] - 1);
  const std::vector<int64_t> down = remainders(p, 0), across = remainders(p, 1);
  for (const int64_t row : down)
    for (const int64_t column : across) {
      const int64_t start = column - p.padding[1], stride = p.stride[1];
      const int64_t skipped = ceil_div(std::max<int64_t>(-start, 0), stride);
      const int64_t stop =
          std::min(pitch, ceil_div(std::max<int64_t>(p.shape[3] - start, 0), stride));
      phases.push_back({row - p.padding[0], start + skipped * stride, skipped, stop - skipped});
    }

  // A band's planes stay in L2 and its results in L1, unless it would then be too short to pay.
  constexpr int64_t kPlaneFloats = 96 << 10, kFewestPixels = 96;
  const int64_t planes = channels * static_cast<int64_t>(phases.size());
  const int64_t pixels =
      std::clamp<int64_t>(kPlaneFloats / planes, kFewestPixels, p.is_depthwise() ? 4096 : 1024);
  band_rows = part_of(p.out[0], std::max(pixels / pitch, 2 * extra_rows));
  if (p.is_depthwise()) band_rows = std::min(p.out[0], round_up(band_rows, kTileRows));
  if (1.0 * planes * (band_rows + extra_rows) * pitch > 0x1p48) throw std::bad_alloc();
  plane_floats = (band_rows + extra_rows) * pitch;
  channel_floats = round_up(phases.size() * plane_floats, 16) | 16;

  offsets.reserve(channels * p.kernel[0] * p.kernel[1]);
  for (int64_t i = 0; i < p.kernel[0]; ++i)
    for (int64_t j = 0; j < p.kernel[1]; ++j) {
      const int64_t phase = i % down.size() * across.size() + j % across.size();
      offsets.push_back(phase * plane_floats + reach(0, i) * pitch + reach(1, j));
    }
  const int64_t taps = depth();
  for (int64_t i = 0; i < (channels - 1) * taps; ++i)
    offsets.push_back(offsets[i] + channel_floats);

  chain_step = down.size() * p.kernel[1];
  const auto follows = [&](int64_t entry) {
    return entry % taps >= chain_step && offsets[entry] == offsets[entry - chain_step] + pitch;
  };
  for (int64_t first = 0; first < depth() && p.is_depthwise(); ++first) {
    if (follows(first)) continue;
    int64_t last = first;
    while (last % taps + chain_step < taps && follows(last + chain_step)) last += chain_step;
    chains.push_back({first, last + 1});
  }
}

bool convolve(const Convolution& p, const LayerBuild& build, int threads,
              InterruptCheck interrupted) {
  const int64_t groups = p.shape[0] * p.groups;
  if (groups == 0 || p.group_outputs == 0) return true;
  const bool in_pairs = build.pair_products && p.x.dtype == Dtype::kBFloat16 && !p.is_depthwise();
  const ProductBuild& products = in_pairs ? *build.pair_products : build.products;
  ConvolutionKernel* const kernel = p.is_depthwise() ? build.depthwise : products.convolution;
  const ConvolutionPlan plan(p, in_pairs ? 2 : 1);
  const double work = (p.group_outputs + 8.0) * groups * plan.depth() * p.out[0] * p.out[1];
  threads = static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, threads));

  // A group's outputs are cut last, since each of those tasks copies the same input.
  const int64_t bands = ceil_div(p.out[0], plan.band_rows);
  const int64_t wanted = ceil_div(threads == 1 ? 1 : threads * kTasksPerThread, bands);
  const int64_t groups_each = ceil_div(groups, wanted), group_cuts = ceil_div(groups, groups_each);
  const int64_t outputs_each =
      round_up(ceil_div(p.group_outputs, ceil_div(wanted, 2 * group_cuts)), 4 * plan.kMaxOutputs);
  const int64_t output_cuts = ceil_div(p.group_outputs, outputs_each);
  const int64_t count = group_cuts * bands * output_cuts;
  const Memory memory(std::min<int64_t>(threads, count), plan.scratch_floats());
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    const int64_t output = index % output_cuts * outputs_each;
    const int64_t group = index / output_cuts / bands * groups_each;
    const ConvolutionTask task{index / output_cuts % bands * plan.band_rows, group,
                               std::min(groups, group + groups_each), output,
                               std::min(p.group_outputs, output + outputs_each)};
    kernel(plan, task, memory.scratch(worker), stop_check);
  };
  return parallel_for(count, threads, std::cref(run_task), interrupted);
}

bool pool(Pool p, const LayerBuild& build, int threads, InterruptCheck interrupted) {
  constexpr int64_t kBandFloats = 4096;
  p.band_rows = part_of(p.out[0], kBandFloats / p.pitch());
  const int64_t each = p.band_rows * p.kernel[0] * p.pitch();
  return in_ranges(
      p.shape[0] * p.shape[1] * p.bands(), each, p.scratch_floats(), threads, interrupted,
      [&](int64_t first, int64_t stop, float* scratch) { build.pool(p, first, stop, scratch); });
}

}  // namespace anyattn
