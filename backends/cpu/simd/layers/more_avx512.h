// The vector functions on AVX-512 that only the layers need. layer_kernels.h lists them.

ANYATTN_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
ANYATTN_INLINE Vec square_root(Vec x) { return _mm512_sqrt_ps(x); }
ANYATTN_INLINE void unzip(Vec a, Vec b, Vec& even, Vec& odd) {
  const Ints order = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  even = _mm512_permutex2var_ps(a, (__m512i)order, b);
  odd = _mm512_permutex2var_ps(a, (__m512i)(order + 1), b);
}

template <class V>
ANYATTN_INLINE V load_start(const char* from, int bytes) {
  const __mmask16 lanes = (1 << bytes / static_cast<int>(sizeof(V) / kLanes)) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_maskz_loadu_ps(lanes, from);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi16(lanes, from);
}
template <class V>
ANYATTN_INLINE void store_start(char* to, V x, int bytes) {
  const __mmask16 lanes = (1 << bytes / static_cast<int>(sizeof(V) / kLanes)) - 1;
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_ps(to, lanes, x);
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi16(to, lanes, (__m256i)x);
}
