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

ANYATTN_INLINE Vec load_zipped_bytes(const char* a, const char* b) {
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Vec)_mm512_permutexvar_epi8((__m512i)(lanes * 0x02020202 + 0x21012000),
                                      load_halves(a, b));
}

// The two bytes of the bfloat16 for each of a code's 128 magnitudes.
struct CodeTable {
  alignas(64) uint8_t low[128] = {}, high[128] = {};

  constexpr explicit CodeTable(Dtype dtype) {
    for (int code = 0; code < 128; ++code) {
      // The magnitude is digits * 2^power.
      int digits = code ? code : 128, power = 0;
      if (dtype == Dtype::kFloat8)
        digits = code < 8 ? code : code % 8 + 8, power = (code < 8 ? 1 : code / 8) - 18;
      while (digits && digits < 128) digits *= 2, --power;
      const int bits = digits ? (power + 134) << 7 | (digits - 128) : 0;
      low[code] = bits & 255, high[code] = bits >> 8;
    }
  }
};
template <Dtype dtype>
constexpr CodeTable kCodeTable(dtype);

template <Dtype dtype>
ANYATTN_INLINE void widen_codes(Vec codes, Vec& first, Vec& second) {
  const auto& table = kCodeTable<dtype>;
  const __m512i bytes = (__m512i)codes;
  const __m512i index = dtype == Dtype::kInt8 ? _mm512_abs_epi8(bytes) : bytes;
  // int8's 0 and -128 share an entry.
  const __mmask64 kept = dtype == Dtype::kInt8 ? _mm512_test_epi8_mask(bytes, bytes) : ~0ull;
  const __m512i low =
      _mm512_permutex2var_epi8(load<__m512i>(table.low), index, load<__m512i>(table.low + 64));
  const Bits magnitude = (Bits)_mm512_maskz_permutex2var_epi8(
      kept, load<__m512i>(table.high), index, load<__m512i>(table.high + 64));
  const __m512i high = (__m512i)(magnitude | ((Bits)codes & 0x80808080u));
  first = (Vec)_mm512_unpacklo_epi8(low, high), second = (Vec)_mm512_unpackhi_epi8(low, high);
}
