// The ops along the last axis. Each finishes a row while it is in the processor's cache.
class RowOps {
 public:
  RowOps(const RowOp& p, int64_t first_row, Scratch scratch)
      : p_(p),
        row_(p.shape, first_row),
        dim_(p.shape[3]),
        floats_(scratch.take(dim_)),
        spare_{scratch.take(dim_), scratch.take(dim_), scratch.take(dim_)} {}

  void run(int64_t rows) {
    for (; rows; --rows, row_.step()) switch (p_.kind) {
        case RowOp::kSoftmax:
        case RowOp::kLogSoftmax:
          softmaxes();
          break;
        case RowOp::kMoments:
          write_moments();
          break;
        default:
          with_dtype(p_.x.dtype, [&](auto dtype) { layer<dtype.value>(); });
      }
  }

 private:
  static constexpr Dtype kFloat = Dtype::kFloat32;

  const char* items_of(const View& view, int64_t count, int spare) const {
    return view ? packed(view, row_.in(view), count, spare_[spare]) : nullptr;
  }

  // Float32 in whole vectors is used in place.
  Line line() const {
    const char* const x = items_of(p_.x, dim_, 0);
    const uintptr_t next = reinterpret_cast<uintptr_t>(row_.in(p_.x)) + p_.x.strides[2];
    const uintptr_t next_step = kLanes * item_size(p_.x.dtype);
    if (p_.x.dtype == kFloat && dim_ % kLanes == 0)
      return {x, row_.in(p_.y), dim_, sizeof(Vec), true, next, next_step};
    with_dtype(p_.x.dtype, [&](auto dtype) {
      float* const to = floats_;
      for (int64_t i = 0, dim = dim_; i < dim; i += kLanes) {
        fetch(reinterpret_cast<uintptr_t>(x) + i * item_size(dtype) + kBytesAhead);
        store(to + i, load_items<dtype.value>(x + i * item_size(dtype), dim - i));
      }
    });
    return {bytes_of(floats_), bytes_of(floats_), dim_, sizeof(Vec), true, next, next_step};
  }

  void softmaxes() const {
    const Line x = line();
    p_.kind == RowOp::kSoftmax ? softmax(x) : log_softmax(x);
    if (x.to != row_.in(p_.y)) narrow(floats_, dim_, p_.y.dtype, row_.in(p_.y));
  }

  void write_moments() const {
    const Moments found = moments(line());
    const float fields[] = {found.scale[0], found.mean[0], found.rest[0], found.variance[0]};
    std::memcpy(row_.in(p_.y), fields, sizeof fields);
  }

  template <Dtype dtype>
  void layer() const {
    if (p_.kind == RowOp::kAffine) return affine<dtype>();
    p_.is_rope() ? rope<dtype>() : norm<dtype>();
  }

  template <Dtype dtype>
  void norm() const {
    const Line x = line();
    const Moments found = moments(x, p_.kind == RowOp::kLayerNorm);
    const double scale = found.scale[0];
    const double spread = std::sqrt(found.variance[0] + p_.eps * scale * scale);
    // Only a constant row's factor can be too large for a float, and it multiplies zeros.
    const Vec factor = splat(spread > 0 ? std::min<double>(1 / spread, FLT_MAX) : 1 / spread);
    const char *weight = items_of(p_.first, dim_, 1), *bias = items_of(p_.second, dim_, 2);
    char* const y = row_.in(p_.y);
    for (int64_t i = 0; i < x.vectors(); ++i) {
      const int64_t offset = i * kLanes * item_size(dtype), left = x.items - i * kLanes;
      x.fetch_next(i);
      Vec result = found.centred(x[i]) * factor;
      if (weight) result *= load_items<dtype>(weight + offset, left);
      if (bias) result += load_items<dtype>(bias + offset, left);
      store_items<dtype>(y + offset, result, left);
    }
  }

  template <Dtype dtype>
  void affine() const {
    const char *x = items_of(p_.x, dim_, 0), *centre = row_.in(p_.centre);
    const char *weight = row_.in(p_.first), *bias = row_.in(p_.second);
    char* const y = row_.in(p_.y);
    const bool varies = p_.centre.strides[3];
    for (int64_t i = 0, dim = dim_; i < dim; i += kLanes) {
      fetch(reinterpret_cast<uintptr_t>(x) + i * item_size(dtype) + kBytesAhead);
      fetch(reinterpret_cast<uintptr_t>(y) + i * item_size(dtype) + kBytesAhead);
      const auto at = [&](const char* from) {
        return varies ? load_items<kFloat>(from + i * 4, dim - i) : splat(load<float>(from));
      };
      // The difference of halves can't overflow.
      const Vec half = fma(load_items<dtype>(x + i * item_size(dtype), dim - i), splat(0.5f),
                           at(centre) * -0.5f);
      store_items<dtype>(y + i * item_size(dtype), fma(half * at(weight), splat(2), at(bias)),
                         dim - i);
    }
  }

  template <Dtype dtype>
  void rope() const {
    constexpr int size = item_size(dtype);
    const int64_t pairs = p_.pairs;
    const bool is_interleaved = p_.kind == RowOp::kInterleavedRope;
    const char* x = items_of(p_.x, dim_, 0);
    const char *cosines = items_of(p_.first, pairs, 1), *sines = items_of(p_.second, pairs, 2);
    char* const y = row_.in(p_.y);
    for (int64_t i = 0; i < pairs; i += kLanes) {
      // Where the two vectors lie that hold these pairs, and how many items each has.
      const int64_t left = pairs - i, low = is_interleaved ? 2 * i : i;
      const int64_t high = low + (is_interleaved ? kLanes : pairs);
      const int64_t lows = is_interleaved ? 2 * left : left;
      const int64_t highs = is_interleaved ? 2 * left - kLanes : left;
      Vec a = load_items<dtype>(x + low * size, lows);
      Vec b = highs > 0 ? load_items<dtype>(x + high * size, highs) : Vec{};
      if (is_interleaved) unzip(a, b, a, b);
      const Vec cos = load_items<kFloat>(cosines + i * 4, left);
      const Vec sin = load_items<kFloat>(sines + i * 4, left);
      Vec first = a * cos - b * sin, second = a * sin + b * cos;
      if (is_interleaved) zip(first, second, first, second);
      store_items<dtype>(y + low * size, first, lows);
      if (highs > 0) store_items<dtype>(y + high * size, second, highs);
    }
    if (const int64_t turned = 2 * pairs * size; turned < dim_ * size)
      std::memcpy(y + turned, x + turned, dim_ * size - turned);
  }

  const RowOp& p_;
  RowIndex row_;
  const int64_t dim_;
  float* const floats_;
  float* const spare_[3];
};

inline void run_rows(const RowOp& p, int64_t first, int64_t stop, float* scratch) {
  RowOps(p, first, {scratch}).run(stop - first);
}
