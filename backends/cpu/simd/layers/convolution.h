// Direct convolution, with pixels along the lanes. `ConvolutionPlan` says how the input is laid
// out.
class ConvolutionBand {
 public:
  ConvolutionBand(const ConvolutionPlan& plan, int64_t first_row, Scratch scratch)
      : p_(plan.problem),
        plan_(plan),
        first_row_(first_row),
        rows_(std::min(plan.band_rows, p_.out[0] - first_row)),
        pixels_(scratch.take(plan.pixel_floats())),
        weights_(scratch.take(ConvolutionPlan::kMaxOutputs * plan.weight_pitch())),
        results_(scratch.take(ConvolutionPlan::kMaxOutputs * plan.result_pitch())) {
    std::fill_n(pixels_, plan.pixel_floats(), 0.f);  // The padding stays so.
  }

  // Some of a group's output channels, for one image.
  void run(int64_t image, int64_t group, int64_t first, int64_t stop, StopCheck& stop_check) {
    with_dtype(p_.x.dtype, [&](auto dtype) { stage<dtype.value>(image, group); });
    for (int64_t outputs; first < stop && !stop_check.stopped(); first += outputs) {
      const int64_t channel = group * p_.group_outputs + first;
      outputs = stop - first > kOutputs / 4 ? std::min<int64_t>(kOutputs, stop - first) : 1;
      read_weights(channel, outputs);
      multiply_band(outputs);
      with_dtype(p_.y.dtype, [&](auto dtype) { write<dtype.value>(image, channel, outputs); });
    }
  }

 private:
  static constexpr int kOutputs = kRegisters / 4, kVectors = 3, kLoneVectors = 4;
  static_assert(kOutputs <= ConvolutionPlan::kMaxOutputs);
  static_assert(kLoneVectors * kLanes <= ConvolutionPlan::kSlack);

  template <Dtype dtype>
  void stage(int64_t image, int64_t group) const {
    const int64_t pitch = plan_.pitch, rows = rows_ + plan_.extra_rows;
    for (int64_t input = 0; input < p_.group_inputs; ++input) {
      const char* const x = p_.x.at(image, group * p_.group_inputs + input, 0);
      float* plane = pixels_ + input * plan_.channel_floats;
      for (const ConvolutionPlan::Phase phase : plan_.phases) {
        int64_t row = first_row_ * p_.stride[0] + phase.row;
        for (int64_t r = 0; r < rows && phase.columns > 0; ++r, row += p_.stride[0])
          if (row >= 0 && row < p_.shape[2])
            copy_columns<dtype>(x + row * p_.x.strides[2] + phase.column * item_size(dtype),
                                phase.columns, plane + r * pitch + phase.skipped);
        plane += plan_.plane_floats;
      }
    }
  }

  template <Dtype dtype>
  ANYATTN_INLINE void copy_columns(const char* from, int64_t count, float* to) const {
    constexpr int size = item_size(dtype);
    const int64_t stride = p_.stride[1];
    if (stride == 1) return copy_items<dtype, Dtype::kFloat32>(from, count, bytes_of(to));
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t left = std::min<int64_t>(kLanes, count - i), span = 2 * (count - i) - 1;
      const char* const start = from + i * stride * size;
      Vec pixels, others;
      if (stride == 2) {
        others = span > kLanes ? load_items<dtype>(start + kLanes * size, span - kLanes) : Vec{};
        unzip(load_items<dtype>(start, span), others, pixels, others);
      } else {
        char items[kLanes * size];
        pixels = load_items<dtype>(gather(start, stride * size, size, left, items), left);
      }
      store_items<Dtype::kFloat32>(bytes_of(to + i), pixels, left);
    }
  }

  void read_weights(int64_t channel, int64_t outputs) {
    for (int64_t n = 0; n < (outputs == 1 ? 1 : kOutputs); ++n) {
      const int64_t own = channel + std::min(n, outputs - 1);  // The last stands in for the rest.
      widen(p_.weight.dtype, p_.weight.at(0, 0, own), plan_.depth(),
            weights_ + n * plan_.weight_pitch());
    }
  }

  void multiply_band(int64_t outputs) const {
    const int64_t vectors = ceil_div((rows_ - 1) * plan_.pitch + p_.out[1], kLanes);
    if (outputs == 1) {
      for (int64_t i = 0; i < vectors; i += kLoneVectors)
        multiply_tile<1, kLoneVectors>(i * kLanes);
      return;
    }
    for (int64_t i = 0, count; i < vectors; i += count) {
      count = vectors - i == 4 || vectors - i < kVectors ? 2 : kVectors;
      count == 2 ? multiply_tile<kOutputs, 2>(i * kLanes)
                 : multiply_tile<kOutputs, kVectors>(i * kLanes);
    }
  }

  template <int S, int N>
  __attribute__((noinline)) void multiply_tile(int64_t first) const {
    const int64_t pitch = plan_.weight_pitch();
    const float *pixels = pixels_ + first, *weights = weights_;
    Vec sums[S][N] = {};
    for (const int64_t offset : plan_.offsets) {
      Vec operands[N];
      UNROLLED_FOR (int n = 0; n < N; ++n) operands[n] = load(pixels + offset + n * kLanes);
      UNROLLED_FOR (int s = 0; s < S; ++s) {
        const Vec weight = splat(weights[s * pitch]);
        UNROLLED_FOR (int n = 0; n < N; ++n) sums[s][n] = fma(weight, operands[n], sums[s][n]);
      }
      ++weights;
    }
    float* const results = results_ + first;
    const int64_t result_pitch = plan_.result_pitch();
    UNROLLED_FOR (int s = 0; s < S; ++s)
      UNROLLED_FOR (int n = 0; n < N; ++n)
        store(results + s * result_pitch + n * kLanes, sums[s][n]);
  }

  template <Dtype dtype>
  void write(int64_t image, int64_t channel, int64_t outputs) const {
    constexpr int size = item_size(dtype);
    const int64_t width = p_.out[1], pitch = plan_.pitch;
    for (int64_t n = 0; n < outputs; ++n) {
      const float bias = p_.bias ? load_items<dtype>(p_.bias.at(0, 0, 0, channel + n), 1)[0] : 0;
      const float* results = results_ + n * plan_.result_pitch();
      char* y = p_.y.at(image, channel + n, first_row_);
      for (int64_t rows = rows_; rows; --rows, results += pitch, y += width * size)
        for (int64_t i = 0; i < width; i += kLanes)
          store_items<dtype>(y + i * size, load(results + i) + bias, width - i);
    }
  }

  const Convolution& p_;
  const ConvolutionPlan& plan_;
  const int64_t first_row_, rows_;
  float* const pixels_;   // [input channel][phase][row][pitch]
  float* const weights_;  // [output][weight_pitch]
  float* const results_;  // [output][row][pitch]
};

inline void run_convolution(const ConvolutionPlan& plan, const ConvolutionTask& task,
                            float* scratch, StopCheck& stop_check) {
  ConvolutionBand band(plan, task.first_row, {scratch});
  const int64_t groups = plan.problem.groups;
  for (int64_t i = task.first_group; i < task.stop_group; ++i)
    band.run(i / groups, i % groups, task.first_output, task.stop_output, stop_check);
}
