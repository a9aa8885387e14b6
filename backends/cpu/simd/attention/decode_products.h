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
  Tokens tokens;
  int first_key, stop_key;
  // Memory is kept busy all along, with two streams because it serves those faster than one. The
  // pass's n-th pair of keys fetches from `ahead + n * ahead_stride`, and from `ahead_gap` beyond.
  uintptr_t ahead = 0;
  int64_t ahead_stride = 0, ahead_gap = 0;
  int64_t ahead_part = 0;  // how far `ahead` moves for each further part of the columns
};

// scores[r][j] = queries[r] . key j, for R rows and whole groups of keys. A pass that shares the
// keys with others fetches for half of them only.
template <class Format, int R, bool shared>
void score_keys(const Pass& pass, const float* queries, int64_t dim, float* scores) {
  static_assert(Tile::kGroup == 4);
  const Tokens tokens = pass.tokens;
  const int64_t ahead_stride = pass.ahead_stride, gap = pass.ahead_gap;
  uintptr_t ahead = pass.ahead;
  for (int j = pass.first_key & -4, stop = pass.stop_key; j < stop; j += 4) {
    const char* const keys[] = {tokens[j], tokens[j + 1], tokens[j + 2], tokens[j + 3]};
    Vec sums[R][4] = {};
    for (int64_t d = 0, byte = 0; d < dim; d += Format::kVectors * kLanes, byte += Format::kBytes) {
      UNROLLED_FOR (int i = 0; i < (shared ? 2 : 4); ++i)
        fetch(ahead + i / 2 * ahead_stride + i % 2 * gap + byte);
      UNROLLED_FOR (int part = 0; part < Format::kVectors; ++part) {
        Vec query[R];
        UNROLLED_FOR (int r = 0; r < R; ++r) query[r] = load(queries + r * dim + d + part * kLanes);
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
          const Vec key = Format::vector(keys[i] + byte, part);
          UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][i] = fma(query[r], key, sums[r][i]);
        }
      }
    }
    ahead += 2 * ahead_stride;
    UNROLLED_FOR (int r = 0; r < R; ++r)
      store_sums(scores + r * kTileKeys + j, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
  }
}

// weighted[r] += weights[r] . values, for R rows and some parts of N reads of columns each.
template <class Format, int R, int N>
void weigh_values(const Pass& whole, int64_t parts, const float* weights, int64_t dim,
                  float* weighted) {
  Pass pass = whole;
  constexpr int C = N * Format::kVectors;
  for (; parts; --parts) {
    Vec sums[R][C] = {};
    const auto add = [&](int64_t j, uintptr_t ahead) __attribute__((always_inline)) {
      UNROLLED_FOR (int i = 0; i < N * Format::kBytes; i += 64) fetch(ahead + i);
      const char* value = pass.tokens[j];
      Vec columns[C];
      UNROLLED_FOR (int c = 0; c < C; ++c)
        columns[c] =
            Format::vector(value + c / Format::kVectors * Format::kBytes, c % Format::kVectors);
      UNROLLED_FOR (int r = 0; r < R; ++r) {
        const Vec weight = splat(weights[r * kTileKeys + j]);
        UNROLLED_FOR (int c = 0; c < C; ++c) sums[r][c] = fma(weight, columns[c], sums[r][c]);
      }
    };
    uintptr_t ahead = pass.ahead;
    int64_t j = pass.first_key;
    for (; j + 1 < pass.stop_key; j += 2, ahead += pass.ahead_stride)
      add(j, ahead), add(j + 1, ahead + pass.ahead_gap);
    if (j < pass.stop_key) add(j, ahead);
    UNROLLED_FOR (int r = 0; r < R; ++r)
      UNROLLED_FOR (int c = 0; c < C; ++c) {
        float* sum = weighted + r * dim + c * kLanes;
        store(sum, load(sum) + sums[r][c]);
      }
    pass.tokens.base += N * Format::kBytes, pass.ahead += pass.ahead_part;
    weighted += C * kLanes;
  }
}
