// Direct convolution as a matrix product, with a band's pixels along the lanes.
class DenseBand {
 public:
  static constexpr int kOutputs = kRegisters / 4;

  DenseBand(const Planes& planes, Scratch& scratch)
      : p_(planes.p),
        plan_(planes.plan),
        planes_(planes),
        weights_(scratch.take(kOutputs * plan_.weight_pitch())),
        results_(scratch.take(kOutputs * plan_.result_pitch())) {}

  void run(int64_t image, int64_t channel, int64_t outputs) const {
    for (int64_t n = 0; n < kOutputs; ++n)  // The last output stands in for any past it.
      read_weights(channel + std::min(n, outputs - 1), weights_ + n * plan_.weight_pitch());
    const uintptr_t y = reinterpret_cast<uintptr_t>(p_.y.at(image, channel, planes_.first_row));
    const uintptr_t next = reinterpret_cast<uintptr_t>(p_.weight.at(0, 0, channel + outputs));
    const int64_t vectors = ceil_div((planes_.rows - 1) * plan_.pitch + p_.out[1], kLanes);
    for (int64_t i = 0, count; i < vectors; i += count) {
      count = vectors - i == 4 || vectors - i < kVectors ? 2 : kVectors;
      for (int64_t n = 0; n < outputs; ++n)
        for (int64_t each = i; each < i + count; ++each)
          fetch(y + n * p_.y.strides[1] + each * kLanes * item_size(p_.y.dtype));
      count == 2 ? multiply_tile<2>(i * kLanes, next) : multiply_tile<kVectors>(i * kLanes, next);
    }
    with_operand_dtype(p_.y.dtype,
                       [&](auto dtype) { write<dtype.value>(image, channel, outputs); });
  }

 private:
  static constexpr int kVectors = 3;
  static_assert(kOutputs <= ConvolutionPlan::kMaxOutputs);

  void read_weights(int64_t channel, float* to) const {
    const char* from = p_.weight.at(0, 0, channel);
    const int64_t taps = p_.kernel[0] * p_.kernel[1], inputs = p_.group_inputs;
    if constexpr (kTerms == 1) return widen(p_.weight.dtype, from, inputs * taps, to);
    if (taps == 1 && inputs % 2 == 0) return widen(Dtype::kFloat32, from, inputs / 2, to);
    for (int64_t input = 0; input < inputs; input += 2, from += 4 * taps, to += taps)
      for (int64_t i = 0; i < taps; i += kLanes) {
        const auto at = [&](int64_t tap) {
          return load_items<Dtype::kBFloat16>(from + 2 * tap, taps - i);
        };
        store(to + i, paired(at(i), input + 1 < inputs ? at(taps + i) : Vec{}));
      }
  }

  // Meanwhile it fetches the weights that start at `next`.
  template <int N>
  __attribute__((noinline)) void multiply_tile(int64_t first, uintptr_t next) const {
    const int64_t pitch = plan_.weight_pitch(), step = kOutputs * kTerms * item_size(p_.x.dtype);
    const float *pixels = planes_.pixels + first, *weights = weights_;
    Vec sums[kOutputs][N];
    UNROLLED_FOR (int s = 0; s < kOutputs; ++s)
      UNROLLED_FOR (int n = 0; n < N; ++n) sums[s][n] = Vec{};
    for (const int64_t offset : plan_.offsets) {
      fetch(next += step);
      add_products(pixels + offset, weights++, pitch, sums);
    }
    float* const results = results_ + first;
    const int64_t result_pitch = plan_.result_pitch();
    UNROLLED_FOR (int s = 0; s < kOutputs; ++s)
      UNROLLED_FOR (int n = 0; n < N; ++n)
        store(results + s * result_pitch + n * kLanes, sums[s][n]);
  }

  template <Dtype dtype>
  void write(int64_t image, int64_t channel, int64_t outputs) const {
    constexpr int size = item_size(dtype);
    const int64_t width = p_.out[1], pitch = plan_.pitch;
    for (int64_t n = 0; n < outputs; ++n) {
      const Vec bias = bias_of<dtype>(p_, channel + n);
      const float* results = results_ + n * plan_.result_pitch();
      char* y = p_.y.at(image, channel + n, planes_.first_row);
      for (int64_t rows = planes_.rows; rows; --rows, results += pitch, y += width * size)
        for (int64_t i = 0; i < width; i += kLanes)
          store_items<dtype>(y + i * size, load(results + i) + bias, width - i);
    }
  }

  const Convolution& p_;
  const ConvolutionPlan& plan_;
  const Planes& planes_;
  float* const weights_;  // [output][weight_pitch]
  float* const results_;  // [output][row][pitch]
};
