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

// Keeps memory busy all along, by fetching the next tile's tokens in order while this one is read.
class Fetcher {
 public:
  // `step` will be called about `steps` times.
  Fetcher(Tokens tokens, int count, int64_t token_bytes, int64_t steps)
      : tokens_(tokens),
        count_(token_bytes ? count : 0),
        token_bytes_(token_bytes),
        steps_(steps) {}

  ANYATTN_INLINE void step() {
    for (credit_ -= kTileKeys; credit_ < 0 && fetched_ < count_; credit_ += steps_)
      fetch_bytes(tokens_[fetched_++], token_bytes_);
  }

 private:
  Tokens tokens_;
  int count_, fetched_ = 0;
  int64_t token_bytes_, steps_, credit_ = 0;
};

// scores[r][j] = queries[r] . key j, for R rows and whole groups of keys. It steps the fetcher for
// each read of a group.
template <class Format, int R>
void score_keys(Tokens tokens, KeySpan span, Fetcher& ahead, const float* queries, int64_t dim,
                float* scores) {
  static_assert(Tile::kGroup == 4);
  Fetcher fetcher = ahead;  // A copy can stay in registers.
  for (int j = span.first / 4 * 4; j < span.stop; j += 4) {
    const char* const keys[] = {tokens[j], tokens[j + 1], tokens[j + 2], tokens[j + 3]};
    Vec sums[R][4] = {};
    for (int64_t d = 0, byte = 0; d < dim; d += Format::kVectors * kLanes, byte += Format::kBytes) {
      fetcher.step();
      UNROLLED_FOR (int part = 0; part < Format::kVectors; ++part) {
        Vec query[R];
        UNROLLED_FOR (int r = 0; r < R; ++r) query[r] = load(queries + r * dim + d + part * kLanes);
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
          const Vec key = Format::vector(keys[i] + byte, part);
          UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][i] = fma(query[r], key, sums[r][i]);
        }
      }
    }
    UNROLLED_FOR (int r = 0; r < R; ++r)
      store_sums(scores + r * kTileKeys + j, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
  }
  ahead = fetcher;
}

// weighted[r] = weighted[r] * decays[r] + weights[r] . values, for R rows and N reads of columns.
// It steps the fetcher for each key.
template <class Format, int R, int N>
void weigh_values(Tokens tokens, KeySpan span, Fetcher& ahead, const float* weights,
                  const float* decays, int64_t dim, float* weighted) {
  constexpr int C = N * Format::kVectors;
  Vec sums[R][C] = {};
  Fetcher fetcher = ahead;
  for (int j = span.first; j < span.stop; ++j) {
    fetcher.step();
    const char* value = tokens[j];
    Vec columns[C];
    UNROLLED_FOR (int c = 0; c < C; ++c)
      columns[c] =
          Format::vector(value + c / Format::kVectors * Format::kBytes, c % Format::kVectors);
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      const Vec weight = splat(weights[r * kTileKeys + j]);
      UNROLLED_FOR (int c = 0; c < C; ++c) sums[r][c] = fma(weight, columns[c], sums[r][c]);
    }
  }
  ahead = fetcher;
  UNROLLED_FOR (int r = 0; r < R; ++r)
    UNROLLED_FOR (int c = 0; c < C; ++c) {
      float* sum = weighted + r * dim + c * kLanes;
      store(sum, fma(load(sum), splat(decays[r]), sums[r][c]));
    }
}
