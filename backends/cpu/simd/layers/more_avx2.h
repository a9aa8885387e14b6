// The vector functions on AVX2 that only the layers need. layer_kernels.h lists them.

ANYATTN_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
ANYATTN_INLINE Vec square_root(Vec x) { return _mm256_sqrt_ps(x); }
ANYATTN_INLINE void unzip(Vec a, Vec b, Vec& even, Vec& odd) {
  even = (Vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, 0x88), 0xd8);
  odd = (Vec)_mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps(a, b, 0xdd), 0xd8);
}

ANYATTN_INLINE __m256i first_lanes(int bytes) {
  return (__m256i)(Ints{0, 4, 8, 12, 16, 20, 24, 28} < bytes);
}
template <class V>
ANYATTN_INLINE V load_start(const char* from, int bytes) {
  if constexpr (sizeof(V) == 32)
    return _mm256_maskload_ps(reinterpret_cast<const float*>(from), first_lanes(bytes));
  V x = {};
  std::memcpy(&x, from, bytes);
  return x;
}
template <class V>
ANYATTN_INLINE void store_start(char* to, V x, int bytes) {
  if constexpr (sizeof(V) == 32)
    return _mm256_maskstore_ps(reinterpret_cast<float*>(to), first_lanes(bytes), x);
  std::memcpy(to, &x, bytes);
}
