// The products of integer codes on AVX-512. decode_integer_products.h says what each is for.

constexpr bool kHasBothKinds = true;

// It is written out, so that the rest of this build needs no VNNI.
#ifndef ANYATTN_VPDPWSSD
#define ANYATTN_VPDPWSSD(sums, a, b) asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#endif

template <bool has_dot>
ANYATTN_INLINE Ints dot_shorts(Ints a, Ints b, Ints sums) {
  if (!has_dot) return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  ANYATTN_VPDPWSSD(sums, a, b);
  return sums;
}

ANYATTN_INLINE Bits load_columns(const char* const (&rows)[4], int64_t byte) {
  const auto two = [&](int i) __attribute__((always_inline)) {
    const __m256i both =
        _mm256_set_m128i(load_bytes(rows[i + 1] + byte), load_bytes(rows[i] + byte));
    return (Vec)_mm512_castsi256_si512(both);
  };
  const Ints words = {0, 4, 16, 20, 1, 5, 17, 21, 2, 6, 18, 22, 3, 7, 19, 23};
  const Ints bytes = Ints{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101 + 0x0c080400;
  const Vec pieces = _mm512_permutex2var_ps(two(0), (__m512i)words, two(2));
  return (Bits)_mm512_shuffle_epi8((__m512i)pieces, (__m512i)bytes);
}

#include "integers_x86.h"
