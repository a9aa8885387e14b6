// The layers' calls as the kernels see them, and the interface of one instruction set's build.
#pragma once

#include "../linked.h"
#include "../scratch.h"
#include "../vectors/target.h"
#include "../views.h"
#include "image_problems.h"

namespace anyattn {

// A linear layer. x has its rows along three axes, the other views use their last axes, and the
// weight's rows are packed.
struct Linear {
  static constexpr int64_t kFewRows = 16, kBlockOutputs = 32;  // for the kernel in linear.h
  int64_t rows, inputs, outputs;
  View x, weight, bias, y;
  int64_t x_shape[4];
  bool is_invariant;  // Many rows must be summed as a few are.

  const char* x_row(int64_t row) const {
    const int64_t outer = row / x_shape[2];
    return x.at(outer / x_shape[1], outer % x_shape[1], row % x_shape[2]);
  }
  int64_t padded_inputs() const { return round_up(inputs, 16); }
};

// A block of y, where x has more than a few rows.
struct LinearTask {
  static constexpr int64_t kMaxRows = 256, kMaxOutputs = 384;
  int64_t first_row, rows, first_output, outputs;
  int64_t most_rows;  // of any task of the call
};

// A function of each element of x and of `other`, which broadcast to y, or else of `number`.
struct Elementwise {
  // On packed items. `other` may be null.
  using Loop = void(const char* x, const char* other, float number, char* y, int64_t count);
  int64_t shape[4];
  View x, other, y;
  float number;
  Loop* loop;
};

// An op along the last axis of x. `first` and `second` are a weight and a bias, or rope's cosines
// and sines. kAffine gives (x - centre) * weight + bias, from float32 operands with equal strides.
// kMoments gives float32, with the fields of `Moments` in place of the axis.
struct RowOp {
  enum Kind {
    kSoftmax,
    kLogSoftmax,
    kMoments,
    kRmsNorm,
    kLayerNorm,
    kAffine,
    kRope,
    kInterleavedRope
  } kind;
  static constexpr int kMomentFields = 4;
  bool down_columns;  // Along the axis before the last instead, for the first three kinds.
  int64_t shape[4], pairs;
  float eps;
  View x, first, second, centre, y;

  bool is_rope() const { return kind >= kRope; }
  // Of columns in scratch: an odd number of cache lines, so that they fall into different sets.
  static int64_t pitch(int64_t columns) { return round_up(columns, 16) | 16; }
};

// What rope turns by: each position, of `[lines, length]`, times each frequency.
struct Angles {
  View positions;  // int64
  int64_t lines, length;
  std::vector<double> frequencies;
};

// New tokens of K and V, and where in a cache's pool they go.
struct CacheWrite {
  struct Side {
    View tokens;         // [B, H, T, dim]
    View plane, scales;  // [1, H, slots, dim or 1]; there are scales if the plane holds codes
    int64_t dim;
  } sides[2];
  int64_t shape[3];            // B, H and T
  Dtype dtype;                 // that tokens are rounded to, before any quantising
  std::vector<int32_t> slots;  // [B, T], with -1 for padding
};

// Two parts of an attention call, and their whole. An lse has a last axis of 1.
struct Merge {
  int64_t shape[4];
  View outs[2], lses[2], out, lse;
};

// The k largest along the last axis of x, the largest first. `values` is optional.
struct TopK {
  int64_t shape[4], k;
  View x, values, indices;

  // How many are gathered before all but the best k are dropped.
  int64_t candidates() const { return 2 * k + 48; }
};

using ConvolutionKernel = void(const ConvolutionPlan&, const ConvolutionTask&, float* scratch,
                               StopCheck&);

// For more than a few rows.
struct LinearKernel {
  int outputs_together;
  size_t (*scratch_floats)(const Linear&, const LinearTask&);
  void (*run)(const Linear&, const LinearTask&, float* scratch, StopCheck&);
};

// The kernels whose cost is all in multiplying.
struct ProductBuild {
  LinearKernel linear;
  ConvolutionKernel* convolution;
};

struct LayerBuild {
  ProductBuild products;
  LinearKernel invariant_linear;
  // Converts x to rows of `padded_inputs` floats; and from those, computes a range of outputs.
  void (*widen_rows)(const Linear&, float* x);
  void (*linear)(const Linear&, const float* x, int64_t first_output, int64_t stop);
  // Null if there is no such function of those operands.
  Elementwise::Loop* (*find_loop)(std::string_view name, const Elementwise&);
  void (*elementwise)(const Elementwise&, int64_t first, int64_t stop);
  void (*rows)(const RowOp&, int64_t first, int64_t stop, float* scratch);
  void (*columns)(const RowOp&, int64_t outer, int64_t first, int64_t width, float* scratch);
  void (*angles)(const Angles&, int64_t first, int64_t stop, float* table);
  void (*write_tokens)(const CacheWrite&, int64_t first, int64_t stop, float* scratch);
  void (*merge)(const Merge&, int64_t first_row, int64_t stop, float* scratch);
  void (*top_k)(const TopK&, int64_t first_row, int64_t stop, float* scratch);
  void (*pool)(const Pool&, int64_t first_band, int64_t stop, float* scratch);
  ConvolutionKernel* depthwise;
  const ProductBuild* pair_products = nullptr;  // for bfloat16, where the processor multiplies it
};

// Each returns false if `interrupted` stopped it.
using RangeBody = std::function<void(int64_t first, int64_t stop, float* scratch)>;
// Shares out `count` parts, each of which reads `elements_each`.
bool in_ranges(int64_t count, int64_t elements_each, int64_t scratch_floats, int threads,
               const InterruptCheck& interrupted, const RangeBody&);
bool map_elements(Elementwise, const LayerBuild&, int threads, InterruptCheck interrupted);
bool top_k(const TopK&, const LayerBuild&, int threads, InterruptCheck interrupted);
bool pool(Pool, const LayerBuild&, int threads, InterruptCheck interrupted);
bool convolve(const Convolution&, const LayerBuild&, int threads, InterruptCheck interrupted);
bool map_rows(const RowOp&, const LayerBuild&, int threads, InterruptCheck interrupted);
bool rope(RowOp, const Angles&, const LayerBuild&, int threads, InterruptCheck interrupted);
bool write_cache(const CacheWrite&, const LayerBuild&, int threads, InterruptCheck interrupted);
bool merge(const Merge&, const LayerBuild&, int threads, InterruptCheck interrupted);
bool linear(const Linear&, const LayerBuild&, int threads, InterruptCheck interrupted);

}  // namespace anyattn
