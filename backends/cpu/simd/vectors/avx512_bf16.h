// The functions on pairs of bfloat16, on AVX512-BF16. Included after avx512.h, in a target with
// avx512bf16 and avx512vbmi. pair_kernels.h says what each is for.

// Clang 16 and 17 crash on a cast to __m512bh when they optimise, so Clang gets the instructions.
#if defined(__clang__)
ANYATTN_INLINE Vec dot_pairs(Vec a, Vec b, Vec sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
ANYATTN_INLINE Vec round_in_order(Vec a, Vec b) {
  Vec rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(a), "v"(b));
  return rounded;
}
#else
ANYATTN_INLINE Vec dot_pairs(Vec a, Vec b, Vec sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
ANYATTN_INLINE Vec round_in_order(Vec a, Vec b) { return (Vec)_mm512_cvtne2ps_pbh(b, a); }
#endif

ANYATTN_INLINE Vec round_to_pairs(Vec a, Vec b) {
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Ints order = lanes | (lanes + kLanes) << 16;
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)round_in_order(a, b));
}

ANYATTN_INLINE Vec load_zipped_bytes(const char* a, const char* b) {
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Vec)_mm512_permutexvar_epi8((__m512i)(lanes * 0x02020202 + 0x21012000),
                                      load_halves(a, b));
}

// The two bytes of the bfloat16 for each of FP8's 128 magnitudes.
struct Fp8Table {
  alignas(64) uint8_t low[128] = {}, high[128] = {};

  constexpr Fp8Table() {
    for (int code = 0; code < 128; ++code) {
      // The magnitude is digits * 2^power.
      int digits = code < 8 ? code : code % 8 + 8, power = (code < 8 ? 1 : code / 8) - 18;
      while (digits && digits < 128) digits *= 2, --power;
      const int bits = digits ? (power + 134) << 7 | (digits - 128) : 0;
      low[code] = bits & 255, high[code] = bits >> 8;
    }
  }
};
constexpr Fp8Table kFp8Table;

ANYATTN_INLINE void widen_fp8(Vec codes, Vec& first, Vec& second) {
  const auto look_up = [&](const uint8_t* table) {
    return _mm512_permutex2var_epi8(load<__m512i>(table), (__m512i)codes,
                                    load<__m512i>(table + 64));
  };
  const __m512i low = look_up(kFp8Table.low);
  const __m512i high = (__m512i)((Bits)look_up(kFp8Table.high) | ((Bits)codes & 0x80808080u));
  first = (Vec)_mm512_unpacklo_epi8(low, high), second = (Vec)_mm512_unpackhi_epi8(low, high);
}
