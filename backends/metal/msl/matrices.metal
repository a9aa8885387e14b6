// Products of tiles, on 8x8 matrices of float.
//
// A threadgroup has four simdgroups, each with 8 rows whose vectors and sums stay in its matrices.
// All four copy a tile into threadgroup memory, as floats. A matrix is opaque, so single elements
// are reached through the simdgroup's own *pad*, where a row has four lanes.
//
// WIDTH, a multiple of 16, is how many columns of a vector are held at once.

namespace anyattn {

enum { SIMDGROUPS = 4, ROWS = 8 * SIMDGROUPS, THREADS = LANES * SIMDGROUPS };

template <int WIDTH>
struct Tiling {
  enum {
    KEYS = WIDTH <= 64 ? 32 : 16,
    COLUMNS = WIDTH < 128 ? WIDTH : 128,  // of V; more would not fit in registers
    TILE_PITCH = WIDTH + 4,               // the excess spreads rows over memory banks
    PAD_PITCH = KEYS + 4,
    TILE_FLOATS = KEYS * TILE_PITCH,
    PAD_FLOATS = 8 * PAD_PITCH
  };
};

typedef metal::simdgroup_float8x8 Matrix;

struct Pad {
  threadgroup float* start;
  threadgroup float* row;  // this lane's
  int pitch;
  int part;  // which quarter of the row is this lane's
};

// Of a row's four lanes.
inline float sum_over_row(float x) {
  x += metal::simd_shuffle_xor(x, ushort(1));
  return x + metal::simd_shuffle_xor(x, ushort(2));
}

template <int N>
inline void clear(thread Matrix* matrices) {
  UNROLLED for (int i = 0; i < N; ++i) {
    matrices[i] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  }
}

// N matrices side by side, for the lanes to read.
template <int N>
inline void to_pad(const thread Pad& pad, thread Matrix* matrices) {
  metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // Earlier reads are over.
  UNROLLED for (int i = 0; i < N; ++i) {
    metal::simdgroup_store(matrices[i], pad.start + 8 * i, ulong(pad.pitch));
  }
  metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // The pad holds the matrices.
}

// N matrices side by side, from what the lanes wrote.
template <int N>
inline void from_pad(const thread Pad& pad, thread Matrix* matrices) {
  metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // Every lane has written.
  UNROLLED for (int i = 0; i < N; ++i) {
    metal::simdgroup_load(matrices[i], pad.start + 8 * i, ulong(pad.pitch));
  }
  metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);  // The pad is free.
}

// WIDTH columns of the simdgroup's eight vectors, times `scale`. This lane's lies at `start`.
template <int WIDTH, typename E>
inline void load_vectors(thread Matrix* vectors, const thread Pad& pad, const thread View<E>& x,
                         long start, float scale, int first_column, int width) {
  UNROLLED for (int i = 0; i < WIDTH / 16; ++i) {
    float entries[4];
    read_columns<4>(entries, x, start, first_column + 16 * i + 4 * pad.part, width);
    UNROLLED for (int j = 0; j < 4; ++j) pad.row[4 * pad.part + j] = entries[j] * scale;
    from_pad<2>(pad, vectors + 2 * i);
  }
}

inline bool is_finite(float x) { return metal::fabs(x) < INFINITY; }

// This thread's share of one line of the tile: COLUMNS of a token, with zeros from `width` on.
// The result is their sum, which isn't finite if one of them isn't.
template <int COLUMNS, int SHARERS, typename E>
inline float copy_token(threadgroup float* line, int sharer, const thread View<E>& x, long start,
                        float scale, int first_column, int width) {
  float sum = 0.0f;
  UNROLLED for (int i = 0; i < COLUMNS; i += 4 * SHARERS) {
    const int column = i + 4 * sharer;
    if (column < COLUMNS) {
      float values[4];
      read_columns<4>(values, x, start, first_column + column, width);
      UNROLLED for (int j = 0; j < 4; ++j) {
        line[column + j] = values[j] * scale;
        sum += values[j] * scale;
      }
    }
  }
  return sum;
}

// Puts 0 in place of inf and NaN, in the same share of a line.
template <int COLUMNS, int SHARERS>
inline void keep_finite(threadgroup float* line, int sharer) {
  for (int column = 4 * sharer; column < COLUMNS; column += 4 * SHARERS) {
    for (int j = column; j < column + 4; ++j) line[j] = is_finite(line[j]) ? line[j] : 0.0f;
  }
}

// Adds this lane's share of queries . tile^T to `dots`. A long head is summed in two halves, since
// rounding piles up over more than 128 terms.
template <int WIDTH>
inline void multiply_keys(thread float* dots, const thread Pad& pad, thread Matrix* queries,
                          const threadgroup float* tile) {
  constexpr int KEYS = Tiling<WIDTH>::KEYS, PITCH = Tiling<WIDTH>::TILE_PITCH;
  constexpr int STEPS = WIDTH <= 128 ? WIDTH / 8 : WIDTH / 16;
  UNROLLED for (int first = 0; first < WIDTH / 8; first += STEPS) {
    Matrix products[KEYS / 8];
    clear<KEYS / 8>(products);
    UNROLLED for (int d = first; d < first + STEPS; ++d) {
      UNROLLED for (int j = 0; j < KEYS / 8; ++j) {
        Matrix keys;
        metal::simdgroup_load(keys, tile + 8 * j * PITCH + 8 * d, ulong(PITCH), ulong2{0, 0}, true);
        metal::simdgroup_multiply_accumulate(products[j], queries[d], keys, products[j]);
      }
    }
    to_pad<KEYS / 8>(pad, products);
    UNROLLED for (int j = 0; j < KEYS / 4; ++j) dots[j] += pad.row[KEYS / 4 * pad.part + j];
  }
}

// sums += weights . tile
template <int WIDTH>
inline void multiply_values(thread Matrix* sums, thread Matrix* weights,
                            const threadgroup float* tile) {
  constexpr int KEYS = Tiling<WIDTH>::KEYS, PITCH = Tiling<WIDTH>::TILE_PITCH;
  constexpr int COLUMNS = Tiling<WIDTH>::COLUMNS;
  UNROLLED for (int j = 0; j < KEYS / 8; ++j) {
    UNROLLED for (int d = 0; d < COLUMNS / 8; ++d) {
      Matrix values;
      metal::simdgroup_load(values, tile + 8 * j * PITCH + 8 * d, ulong(PITCH));
      metal::simdgroup_multiply_accumulate(sums[d], weights[j], values, sums[d]);
    }
  }
}

}  // namespace anyattn
