// The small ops of a transformer block, each in one pass over a row instead of many over an array.
class RowOps {
 public:
  RowOps(const RowOp& p, int64_t row)
      : p_(p),
        a_(row / p.shape[2] / p.shape[1]),
        b_(row / p.shape[2] % p.shape[1]),
        c_(row % p.shape[2]),
        dim_(p.shape[3]) {}

  void run() {
    if (p_.kind == RowOp::kSilu) return silu();
    if (p_.kind == RowOp::kRope) return rope();
    norm(p_.kind == RowOp::kLayerNorm ? mean([&](Vec x) { return x; }) : 0);
  }

 private:
  static constexpr int kPiece = 256;
  using Piece = float[kPiece];

  template <class F>
  static ANYATTN_INLINE void for_each_piece(int64_t size, F f) {
    for (int64_t first = 0; first < size; first += kPiece)
      f(first, static_cast<int>(std::min<int64_t>(kPiece, size - first)));
  }
  void read(const View& view, int64_t first, int count, float* to) const {
    read_row(view, view.at(a_, b_, c_, first), count, to);
  }
  void write(const float* from, int64_t first, int count) const {
    with_dtype(p_.y.dtype, [&](auto dtype) {
      write_scaled<dtype.value>(from, 1, count, p_.y.at(a_, b_, c_, first));
    });
  }

  // e^x for x <= 0. Whole powers of two come out exactly first, or the tail would lose digits.
  static ANYATTN_INLINE Vec precise_exp(Vec x) {
    x = x < -200.f ? splat(-200) : x;
    const Vec power = x * 1.44269504f, whole = power - fraction(power);
    const Vec rest = fma(whole, splat(2.12194440e-4f), fma(whole, splat(-0.693359375f), x));
    return times_two_to_floor(exp(rest), whole);
  }

  void silu() const {
    for_each_piece(dim_, [&](int64_t first, int count) {
      Piece piece;
      read(p_.x, first, count, piece);
      for (int i = 0; i < count; i += kLanes) {
        const Vec x = load(piece + i), small = precise_exp(-abs(x));
        store(piece + i, x * ((x < 0 ? small : splat(1)) / (small + 1)));
      }
      write(piece, first, count);
    });
  }

  template <class F>
  float mean(F f) const {
    double total = 0;
    for_each_piece(dim_, [&](int64_t first, int count) {
      Piece piece;
      read(p_.x, first, count, piece);
      Vec sum = {};
      for (int i = 0; i < count; i += kLanes)
        sum += lane_numbers() < count - i ? f(load(piece + i)) : Vec{};
      total += sum_of_lanes(sum);
    });
    return static_cast<float>(total / dim_);
  }

  void norm(float centre) const {
    const float variance = mean([&](Vec x) { return (x - centre) * (x - centre); });
    const float factor = 1 / std::sqrt(variance + p_.eps);
    for_each_piece(dim_, [&](int64_t first, int count) {
      Piece piece, weight, bias;
      read(p_.x, first, count, piece);
      if (p_.first) read(p_.first, first, count, weight);
      if (p_.second) read(p_.second, first, count, bias);
      for (int i = 0; i < count; i += kLanes) {
        Vec y = (load(piece + i) - centre) * factor;
        if (p_.first) y *= load(weight + i);
        store(piece + i, p_.second ? y + load(bias + i) : y);
      }
      write(piece, first, count);
    });
  }

  void rope() const {
    const int64_t pairs = dim_ / 2;
    for_each_piece(pairs, [&](int64_t first, int count) {
      Piece low, high, cos, sin;
      read(p_.x, first, count, low), read(p_.x, pairs + first, count, high);
      read(p_.first, first, count, cos), read(p_.second, first, count, sin);
      for (int i = 0; i < count; i += kLanes) {
        const Vec a = load(low + i), b = load(high + i);
        store(low + i, a * load(cos + i) - b * load(sin + i));
        store(high + i, a * load(sin + i) + b * load(cos + i));
      }
      write(low, first, count), write(high, pairs + first, count);
    });
  }

  const RowOp& p_;
  const int64_t a_, b_, c_, dim_;
};

inline void run_rows(const RowOp& p, int64_t first, int64_t stop) {
  for (int64_t row = first; row < stop; ++row) RowOps(p, row).run();
}
