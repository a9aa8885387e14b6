// The layers' calls as the kernels see them, and the interface of one instruction set's build.
#pragma once

#include "../scratch.h"
#include "../vectors/target.h"
#include "../views.h"

namespace anyattn {

// A linear layer. x has its rows along three axes, the other views use their last axes, and the
// weight's rows are packed.
struct Linear {
  static constexpr int64_t kFewRows = 16, kTaskOutputs = 64;  // for the kernel in linear.h
  int64_t rows, inputs, outputs;
  View x, weight, bias, y;
  int64_t x_shape[4];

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

// An op along the last axis of x. `first` and `second` are a norm's weight and bias, or rope's
// cosines and sines, in float32.
struct RowOp {
  enum Kind { kSilu, kRmsNorm, kLayerNorm, kRope } kind;
  int64_t shape[4];
  float eps;
  View x, first, second, y;
};

struct LayerBuild {
  int panel_outputs;
  // Converts x to rows of `padded_inputs` floats; and from those, computes one task's outputs.
  void (*widen_rows)(const Linear&, float* x);
  void (*linear)(const Linear&, const float* x, int64_t first_output);
  size_t (*linear_scratch_floats)(const Linear&, const LinearTask&);
  void (*linear_block)(const Linear&, const LinearTask&, float* scratch, StopCheck&);
  void (*rows)(const RowOp&, int64_t first, int64_t stop);
};

namespace layers::avx512 {
extern const LayerBuild build;
}
namespace layers::avx2 {
extern const LayerBuild build;
}
namespace layers::neon {
extern const LayerBuild build;
}

// Each returns false if `interrupted` stopped it.
bool map_rows(const RowOp&, const LayerBuild&, int threads, InterruptCheck interrupted);
bool linear(const Linear&, const LayerBuild&, int threads, InterruptCheck interrupted);

}  // namespace anyattn
