// Small matrices of floats, and their products.

// A tile of a product's result stays in registers.
constexpr int kTileRows = kLanes == 16 ? 12 : 6, kTileVectors = kLanes == 4 ? 4 : 2;

struct Matrix {
  float* data;
  int64_t pitch;

  // Its rows are an odd number of cache lines apart, so that a column falls into all the sets.
  static Matrix in(Scratch& scratch, int64_t rows, int64_t columns) {
    const int64_t pitch = round_up(columns, 16) | 16;
    return {scratch.take(rows * pitch), pitch};
  }
  ANYATTN_INLINE float* operator[](int64_t row) const { return data + row * pitch; }
  ANYATTN_INLINE Matrix from(int64_t row) const { return {(*this)[row], pitch}; }
};

// Calls f(first row, rows) with tiles of about equal height, which is a compile-time constant.
template <class F>
ANYATTN_INLINE void for_row_tiles(int64_t rows, F f) {
  const int64_t tiles = ceil_div(rows, kTileRows), least = rows / tiles, taller = rows % tiles;
  for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
    const int height = static_cast<int>(least + (tile < taller));
    with_constant<kTileRows>(height, [&](auto constant) { f(row, constant); });
    row += height;
  }
}

// out = left right. `columns` is a multiple of N vectors, and each such panel of `right` stays in
// L1 while the rows pass over it.
template <int N = kTileVectors>
__attribute__((noinline)) void product(Matrix left, Matrix right, int64_t rows, int64_t depth,
                                       int64_t columns, Matrix out) {
  for (int64_t column = 0; column < columns; column += N * kLanes) {
    for_row_tiles(rows, [&](int64_t row, auto height) {
      Vec sums[height.value][N];
      multiply(right.data + column, right.pitch, left[row], left.pitch, 1, depth, sums);
      UNROLLED_FOR (int s = 0; s < height.value; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n) store(out[row + s] + column + n * kLanes, sums[s][n]);
    });
  }
}

// out = diag(factors) old + leftᵀ right. `out` may be `old`.
__attribute__((noinline)) inline void decay_and_add(const float* factors, Matrix old, Matrix left,
                                                    Matrix right, int64_t rows, int64_t depth,
                                                    int64_t columns, Matrix out) {
  constexpr int N = kTileVectors;
  for_row_tiles(rows, [&](int64_t row, auto height) {
    for (int64_t column = 0; column < columns; column += N * kLanes) {
      Vec sums[height.value][N];
      UNROLLED_FOR (int s = 0; s < height.value; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n)
          sums[s][n] = load(old[row + s] + column + n * kLanes) * factors[row + s];
      for (int64_t i = 0; i < depth; ++i) {
        Vec operands[N];
        UNROLLED_FOR (int n = 0; n < N; ++n) operands[n] = load(right[i] + column + n * kLanes);
        UNROLLED_FOR (int s = 0; s < height.value; ++s)
          UNROLLED_FOR (int n = 0; n < N; ++n)
            sums[s][n] = fma(splat(left[i][row + s]), operands[n], sums[s][n]);
      }
      UNROLLED_FOR (int s = 0; s < height.value; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n) store(out[row + s] + column + n * kLanes, sums[s][n]);
    }
  });
}

// Both sizes are rounded up to whole vectors.
inline void transpose(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  for (int64_t row = 0; row < rows; row += kLanes)
    for (int64_t column = 0; column < columns; column += kLanes)
      transpose(from[row] + column, from.pitch, to[column] + row, to.pitch);
}

// `count` is rounded up to whole vectors.
inline float dot(const float* a, const float* b, int64_t count) {
  Vec even = {}, odd = {};
  int64_t i = 0;
  for (; i + kLanes < count; i += 2 * kLanes) {
    even = fma(load(a + i), load(b + i), even);
    odd = fma(load(a + i + kLanes), load(b + i + kLanes), odd);
  }
  if (i < count) even = fma(load(a + i), load(b + i), even);
  return sum_of_lanes(even + odd);
}

// Reads `count` items along the view's last axis, and fills up to `padded` with zeros.
__attribute__((noinline)) inline void read_padded(const View& view, const char* from, int64_t count,
                                                  int64_t padded, float* to) {
  with_dtype(view.dtype, [&](auto d) { widen_items<d.value>(from, view.strides[3], count, to); });
  for (int64_t i = round_up(count, kLanes); i < padded; i += kLanes) store(to + i, Vec{});
}

// Fetches the row `ahead` tokens after this one, which the processor can't guess across pages.
ANYATTN_INLINE void fetch_row(const View& view, const char* row, int64_t ahead, int64_t count) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(row) + ahead * view.strides[2];
  for (int64_t i = 0, bytes = count * item_size(view.dtype); i < bytes; i += 64) fetch(first + i);
}

// Writes `count` packed items, and fetches their place in a later token's row.
inline void write_row(float* from, int64_t count, const View& view, char* row, int64_t ahead) {
  narrow(from, count, view.dtype, row);
  fetch_row(view, row, ahead, count);
}

// A plain store first reads the line that it overwrites.
ANYATTN_INLINE void store_past_cache(float* to, Vec x) {
#if defined(__x86_64__)
  UNROLLED_FOR (int i = 0; i < kLanes; i += 4)
    _mm_stream_ps(to + i, __m128{x[i], x[i + 1], x[i + 2], x[i + 3]});
#else
  store(to, x);
#endif
}

// Before another thread may read them.
ANYATTN_INLINE void finish_stores_past_cache() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}
