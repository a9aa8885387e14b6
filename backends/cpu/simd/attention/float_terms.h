// The form in which the kernels for many rows multiply: here, one float32 a lane. pair_terms.h has
// the same functions for bfloat16.
//
// A matrix is an operand "along" its rows if a product sums over each row's own entries, and
// "across" them if it sums over the rows. For floats, both are just the matrix.
struct Terms {
  static constexpr int kPerLane = 1;
  static constexpr bool kScalesQueries = true;  // or else their products must be scaled

  static ANYATTN_INLINE Vec multiply_add(Vec a, Vec b, Vec sums) { return fma(a, b, sums); }

  // Each makes an operand of a tile's K or V, with rows `stride` floats apart.
  static void pack_along(const View& view, Tokens from, int count, int64_t dim, float* to,
                         int64_t stride) {
    pack_tile(view, from, count, dim, to, stride);
  }
  static constexpr auto pack_across = pack_along;

  // Replaces infinities and NaNs with 0.
  static ANYATTN_INLINE Vec finite(Vec x) { return abs(x) < INFINITY ? x : Vec{}; }

  // Each makes an operand of some rows of floats, and says where it is.
  static const float* along(const float* from, KeySpan, int, int64_t, float*) { return from; }
  static const float* across(const float* from, int, int, int64_t, int64_t, float*) { return from; }

  // What to keep of the terms at `index` along a sum, given `keeps(i)`, which is all ones or all
  // zeros in each lane, for each entry i of that sum.
  template <class F>
  static ANYATTN_INLINE Bits kept(int64_t index, F keeps) {
    return keeps(index);
  }
};
