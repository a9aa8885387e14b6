// The decode kernel's two products, which read a tile of K or V in place.

// How a row of K or V comes into registers: kVectors vectors for each kBytes.
template <Dtype dtype>
struct Plain {
  // Codes come two vectors at a time, or fetching ahead would take as long as reading.
  static constexpr int kVectors = item_size(dtype) == 1 ? 2 : 1;
  static constexpr int kBytes = kVectors * kLanes * item_size(dtype);
  static ANYATTN_INLINE Vec vector(const char* from, int part) {
    return load_as_float<dtype>(from + part * (kBytes / kVectors));
  }
};

// The even items, then the odd ones. That takes half the instructions of widening them in order,
// and the queries and sums are simply kept in the same order.
struct BFloat16Pairs {
  static constexpr int kVectors = 2, kBytes = kLanes * 4;
  static ANYATTN_INLINE Vec vector(const char* from, int odd) {
    return (Vec)(odd ? load<Bits>(from) & 0xffff0000u : load<Bits>(from) << 16);
  }
};

// Puts floats into the order of BFloat16Pairs, or back.
inline void reorder_pairs(float* x, int64_t count, bool back) {
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    Vec a = load(x + i), b = load(x + i + kLanes);
    // Zipping comes full circle after log2(2 * kLanes) rounds.
    for (int round = 0; round < (back ? 1 : __builtin_ctz(kLanes)); ++round) zip(a, b, a, b);
    store(x + i, a);
    store(x + i + kLanes, b);
  }
}

// One pass over some keys of a tile, for some rows and columns.
struct Pass {
  const char* data;
  int64_t stride;
  int first_key, stop_key;
  // Memory is kept busy all along: reading key j fetches what lies at `ahead + j * ahead_stride`.
  // An integer, since the next tile may be shorter and the address outside the array.
  uintptr_t ahead;
  int64_t ahead_stride;
};

ANYATTN_INLINE void fetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// scores[r][j] = queries[r] . key j, for R rows. There must be at least 4 keys before `stop_key`.
// A pass that shares the tile with others fetches for every second key only.
template <class Format, int R, bool shared>
void score_keys(const Pass pass, const float* queries, int64_t dim, float* scores) {
  for (int next = pass.first_key; next < pass.stop_key; next += 4) {
    const int j = std::min(next, pass.stop_key - 4);  // The last four may overlap those before.
    const char* keys = pass.data + j * pass.stride;
    uintptr_t ahead = pass.ahead + j * pass.ahead_stride;
    Vec sums[R][4] = {};
    for (int64_t d = 0; d < dim; d += Format::kVectors * kLanes) {
      UNROLLED_FOR (int i = 0; i < 4; i += shared ? 2 : 1) fetch(ahead + i * pass.ahead_stride);
      UNROLLED_FOR (int part = 0; part < Format::kVectors; ++part) {
        Vec query[R];
        UNROLLED_FOR (int r = 0; r < R; ++r) query[r] = load(queries + r * dim + d + part * kLanes);
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
          const Vec key = Format::vector(keys + i * pass.stride, part);
          UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][i] = fma(query[r], key, sums[r][i]);
        }
      }
      keys += Format::kBytes;
      ahead += Format::kBytes;
    }
    UNROLLED_FOR (int r = 0; r < R; ++r)
      store_sums(scores + r * kTileKeys + j, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
  }
}

// weighted[r] = weighted[r] * decays[r] + weights[r] . values, for R rows and N reads of columns.
template <class Format, int R, int N>
void weigh_values(const Pass pass, const float* weights, const float* decays, int64_t dim,
                  float* weighted) {
  constexpr int C = N * Format::kVectors;
  Vec sums[R][C] = {};
  const char* value = pass.data + pass.first_key * pass.stride;
  uintptr_t ahead = pass.ahead + pass.first_key * pass.ahead_stride;
  for (int j = pass.first_key; j < pass.stop_key; ++j) {
    UNROLLED_FOR (int i = 0; i < N * Format::kBytes; i += 64) fetch(ahead + i);
    Vec columns[C];
    UNROLLED_FOR (int c = 0; c < C; ++c)
      columns[c] =
          Format::vector(value + c / Format::kVectors * Format::kBytes, c % Format::kVectors);
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      const Vec weight = splat(weights[r * kTileKeys + j]);
      UNROLLED_FOR (int c = 0; c < C; ++c) sums[r][c] = fma(weight, columns[c], sums[r][c]);
    }
    value += pass.stride;
    ahead += pass.ahead_stride;
  }
  UNROLLED_FOR (int r = 0; r < R; ++r)
    UNROLLED_FOR (int c = 0; c < C; ++c) {
      float* sum = weighted + r * dim + c * kLanes;
      store(sum, fma(load(sum), splat(decays[r]), sums[r][c]));
    }
}
