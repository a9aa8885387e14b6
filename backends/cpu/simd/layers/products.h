// The step of every matrix product here. A lane holds kTerms operands: a float, or two bfloat16.

template <class F>
ANYATTN_INLINE void with_operand_dtype(Dtype dtype, F f) {
  if constexpr (kTerms == 2) f(std::integral_constant<Dtype, Dtype::kBFloat16>{});
  if constexpr (kTerms == 1) with_dtype(dtype, f);
}

// Of floats that came from bfloat16.
ANYATTN_INLINE Vec paired(Vec first, Vec second) { return (Vec)((Bits)first >> 16 | (Bits)second); }

// Adds scalars[s * stride] * vectors[n] to sums[s][n].
template <int S, int N>
ANYATTN_INLINE void add_products(const float* vectors, const float* scalars, int64_t stride,
                                 Vec (&sums)[S][N]) {
  Vec operands[N];
  UNROLLED_FOR (int n = 0; n < N; ++n) operands[n] = load(vectors + n * kLanes);
  UNROLLED_FOR (int s = 0; s < S; ++s) {
    const Vec scalar = splat(scalars[s * stride]);
    UNROLLED_FOR (int n = 0; n < N; ++n) sums[s][n] = multiply_add(scalar, operands[n], sums[s][n]);
  }
}
