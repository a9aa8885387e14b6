// The vector functions on AVX-512, included in a build's namespace. kernels.h says what each is
// for.

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#include "vec.h"

ANYATTN_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
ANYATTN_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
ANYATTN_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
ANYATTN_INLINE float max_of_lanes(Vec x) { return _mm512_reduce_max_ps(x); }

ANYATTN_INLINE Vec fraction(Vec x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
ANYATTN_INLINE Vec times_two_to_floor(Vec a, Vec x) { return _mm512_scalef_ps(a, x); }

ANYATTN_INLINE __m256i load_shorts(const char* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}
ANYATTN_INLINE Vec from_float16(Shorts bits) { return _mm512_cvtph_ps((__m256i)bits); }
ANYATTN_INLINE Vec load_bfloat16(const char* from) {
  return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_shorts(from)), 16);
}
ANYATTN_INLINE __m128i load_bytes(const char* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
ANYATTN_INLINE Vec load_int8(const char* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_bytes(from)));
}
ANYATTN_INLINE Shorts load_signed_bytes(const char* from) {
  return (Shorts)_mm256_cvtepi8_epi16(load_bytes(from));
}
ANYATTN_INLINE Shorts to_float16(Vec x) {
  return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

ANYATTN_INLINE uint64_t lanes_unequal(Vec a, Vec b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ);
}
ANYATTN_INLINE uint64_t nonzero_bytes(const char* from) {
  const __m512i bytes = _mm512_loadu_si512(from);
  return _mm512_test_epi8_mask(bytes, bytes);
}

ANYATTN_INLINE void store_sums(float* to, Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Vec quads = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 halves = _mm512_castps512_ps256(quads) + _mm512_extractf32x8_ps(quads, 1);
  _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

ANYATTN_INLINE void zip(Vec a, Vec b, Vec& low, Vec& high) {
  const Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  low = _mm512_permutex2var_ps(a, (__m512i)order, b);
  high = _mm512_permutex2var_ps(a, (__m512i)(order + 8), b);
}

template <int size>
ANYATTN_INLINE void zip_pieces(Vec a, Vec b, Vec& low, Vec& high) {
  const __m512i x = (__m512i)a, y = (__m512i)b;
  if (size == 2) low = (Vec)_mm512_unpacklo_epi16(x, y), high = (Vec)_mm512_unpackhi_epi16(x, y);
  if (size == 4) low = (Vec)_mm512_unpacklo_epi32(x, y), high = (Vec)_mm512_unpackhi_epi32(x, y);
  if (size == 8) low = (Vec)_mm512_unpacklo_epi64(x, y), high = (Vec)_mm512_unpackhi_epi64(x, y);
}

ANYATTN_INLINE __m512i load_halves(const char* a, const char* b) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(load_shorts(a)), load_shorts(b), 1);
}

ANYATTN_INLINE void load_pieces(const char* const* rows, int64_t byte, Vec& first, Vec& second) {
  const __m512i x = load_halves(rows[0] + byte, rows[4] + byte);
  const __m512i y = load_halves(rows[8] + byte, rows[12] + byte);
  first = (Vec)_mm512_shuffle_i32x4(x, y, 0x88), second = (Vec)_mm512_shuffle_i32x4(x, y, 0xdd);
}
