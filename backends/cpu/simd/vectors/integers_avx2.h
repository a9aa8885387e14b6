// The products of integer codes on AVX2. decode_integer_products.h says what each is for.

constexpr bool kHasBothKinds = false;

template <bool>
ANYATTN_INLINE Ints dot_shorts(Ints a, Ints b, Ints sums) {
  return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

ANYATTN_INLINE Bits load_columns(const char* const (&rows)[4], int64_t byte) {
  const auto repeated = [&](int i) { return _mm256_set1_epi64x(load<int64_t>(rows[i] + byte)); };
  const __m256i front = _mm256_unpacklo_epi8(repeated(0), repeated(1));
  const __m256i back = _mm256_unpacklo_epi8(repeated(2), repeated(3));
  return (Bits)_mm256_blend_epi32(_mm256_unpacklo_epi16(front, back),
                                  _mm256_unpackhi_epi16(front, back), 0xf0);
}

#include "integers_x86.h"
