// Arithmetic on vectors.

// Calls f with n, from 1 to N, as a compile-time constant.
template <int N, class F>
ANYATTN_INLINE void with_constant(int n, F f) {
  if constexpr (N > 1) {
    if (n < N) return with_constant<N - 1>(n, f);
  }
  f(std::integral_constant<int, N>{});
}

// Fetches a cache line into L2. An integer, since the address may lie outside any array.
ANYATTN_INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

ANYATTN_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

// Of whole vectors of floats.
inline bool are_finite(const float* x, int64_t count) {
  Vec zeros = {};
  for (int64_t i = 0; i < count; i += kLanes) zeros += load(x + i) * 0.f;
  return !lanes_unequal(zeros, Vec{});
}

ANYATTN_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

ANYATTN_INLINE float sum_of_lanes(Vec x) {
  float sums[4];
  store_sums(sums, x, x, x, x);
  return sums[0];
}

// e^x for x <= 0. The polynomial is a minimax fit of 2^f on [0, 1), with relative error 8e-8.
// Scores stay in natural units until here: in base 2, a bias of finfo.min would overflow.
ANYATTN_INLINE Vec exp(Vec x) {
  x *= 1.44269504f;
  const Vec f = fraction(x);
  Vec power = fma(splat(1.867131563e-3f), f, splat(9.017026983e-3f));
  power = fma(power, f, splat(5.579991639e-2f));
  power = fma(power, f, splat(2.401644439e-1f));
  power = fma(power, f, splat(6.931512952e-1f));
  return times_two_to_floor(fma(power, f, splat(1)), x);
}

// Near 0, where the quotient would cancel, this is a minimax fit with relative error 4e-9.
ANYATTN_INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec series = fma(splat(-5.704975221e-3f), square, splat(2.063907683e-2f));
  series = fma(series, square, splat(-5.373971164e-2f));
  series = fma(series, square, splat(1.333144158e-1f));
  series = fma(series, square, splat(-3.333328068e-1f));
  const Vec decay = exp(abs(x) * -2.f);
  const Bits far = (Bits)((1.f - decay) / (1.f + decay)) | ((Bits)x & 0x80000000u);
  return abs(x) < 0.625f ? fma(series * square, x, x) : (Vec)far;
}

// Transposes kLanes by kLanes floats. Strides are in floats.
inline void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vec rows[kLanes], zipped[kLanes];
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = load(from + i * from_stride);
  UNROLLED_FOR (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    UNROLLED_FOR (int i = 0; i < kLanes / 2; ++i)
      zip(rows[i], rows[i + kLanes / 2], zipped[2 * i], zipped[2 * i + 1]);
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) store(to + i * to_stride, rows[i]);
}

// sums[s][n] = the sum over i of scalars[s * step_stride + i * depth_stride] * vectors[i][n].
template <Vec (*multiply_add)(Vec, Vec, Vec) = fma, int S, int N>
ANYATTN_INLINE void multiply(const float* vectors, int64_t vector_stride, const float* scalars,
                             int64_t step_stride, int64_t depth_stride, int64_t depth,
                             Vec (&sums)[S][N]) {
  UNROLLED_FOR (int s = 0; s < S; ++s)
    UNROLLED_FOR (int n = 0; n < N; ++n) sums[s][n] = Vec{};
  for (int64_t i = 0; i < depth; ++i, vectors += vector_stride, scalars += depth_stride) {
    Vec operands[N];
    UNROLLED_FOR (int n = 0; n < N; ++n) operands[n] = load(vectors + n * kLanes);
    UNROLLED_FOR (int s = 0; s < S; ++s) {
      const Vec scalar = splat(scalars[s * step_stride]);
      UNROLLED_FOR (int n = 0; n < N; ++n)
        sums[s][n] = multiply_add(scalar, operands[n], sums[s][n]);
    }
  }
}
