// Convolution whose groups have too few outputs to share the pixels that are loaded. Instead a
// vector serves several rows of one output, as it slides down a column of the kernel.
class DepthwiseBand {
 public:
  static constexpr int kOutputs = 1;

  DepthwiseBand(const Planes& planes, Scratch& scratch)
      : p_(planes.p), plan_(planes.plan), planes_(planes), weights_(scratch.take(plan_.depth())) {}

  void run(int64_t image, int64_t channel, int64_t) const {
    widen(p_.weight.dtype, p_.weight.at(0, 0, channel), plan_.depth(), weights_);
    with_dtype(p_.y.dtype, [&](auto dtype) { convolve<dtype.value>(image, channel); });
  }

 private:
  static constexpr int kRows = ConvolutionPlan::kTileRows;

  template <Dtype dtype>
  void convolve(int64_t image, int64_t channel) const {
    constexpr int size = item_size(dtype);
    const int64_t width = p_.out[1], rows = planes_.rows, next = p_.y.strides[1];
    char* const y = p_.y.at(image, channel, planes_.first_row);
    const Vec bias = bias_of<dtype>(p_, channel);
    for (int64_t row = 0; row < rows; row += kRows)
      for (int64_t i = 0; i < width; i += kLanes) {
        Vec sums[kRows];
        UNROLLED_FOR (int r = 0; r < kRows; ++r) sums[r] = bias;
        add_taps(planes_.pixels + row * plan_.pitch + i, sums);
        UNROLLED_FOR (int r = 0; r < kRows; ++r) {
          if (row + r >= rows) continue;
          char* const to = y + ((row + r) * width + i) * size;
          fetch(reinterpret_cast<uintptr_t>(to) + next);
          store_items<dtype>(to, sums[r], width - i);
        }
      }
  }

  ANYATTN_INLINE void add_taps(const float* tile, Vec (&sums)[kRows]) const {
    const int64_t pitch = plan_.pitch, step = plan_.chain_step;
    for (const ConvolutionPlan::Chain chain : plan_.chains) {
      const float* from = tile + plan_.offsets[chain.first];
      Vec window[kRows];
      UNROLLED_FOR (int r = 1; r < kRows; ++r) window[r] = load(from), from += pitch;
      for (int64_t tap = chain.first; tap < chain.stop; tap += step, from += pitch) {
        UNROLLED_FOR (int r = 1; r < kRows; ++r) window[r - 1] = window[r];
        window[kRows - 1] = load(from);
        const Vec weight = splat(weights_[tap]);
        UNROLLED_FOR (int r = 0; r < kRows; ++r) sums[r] = fma(weight, window[r], sums[r]);
      }
    }
  }

  const Convolution& p_;
  const ConvolutionPlan& plan_;
  const Planes& planes_;
  float* const weights_;
};
