// The decode kernel's two products, on pairs of bfloat16. They read a tile of K or V in place.
// Every FP8 code is exactly a bfloat16, so those are widened. Integer codes have their own
// products.

// The rows that one pass serves.
struct RowGroup {
  const float* factors;  // pairs of the queries or the weights, `factor_stride` floats a row
  int64_t factor_stride;
  float* results;  // [row][key] or [row][dim]
  int sharing;     // 1 if another group takes half of the fetching
};

// results[r][j] = scale * queries[r] . key j, for R rows and whole vectors of keys. Keys are
// transposed into the lanes, which takes fewer instructions than summing each score's lanes.
template <Dtype dtype, int R>
void score_pairs(const char* const* keys, int first, int stop, int64_t bytes, float scale,
                 const RowGroup& group, SlabFetcher& shared_fetcher) {
  constexpr int kPairBytes = 2 * item_size(dtype);
  constexpr int kChains = R <= 4 ? 2 : 1;  // of sums for each row, to hide their latency
  SlabFetcher fetcher = shared_fetcher;
  const int sharing = group.sharing;
  for (int j = first; j < stop; j += kLanes) {
    Vec sums[R][kChains] = {};
    const float* queries = group.factors;
    for (int64_t byte = 0; byte < bytes; byte += 32) {
      fetcher.advance<kLanes * 16>(sharing);
      Vec pieces[2][4];
      UNROLLED_FOR (int i = 0; i < 4; ++i)
        load_pieces(keys + j + i, byte, pieces[0][i], pieces[1][i]);
      // The queries are [pair][row].
      const auto add = [&](Vec pairs, int chain) __attribute__((always_inline)) {
        UNROLLED_FOR (int r = 0; r < R; ++r)
          sums[r][chain % kChains] = dot_pairs(pairs, splat(queries[r]), sums[r][chain % kChains]);
        queries += group.factor_stride;
      };
      UNROLLED_FOR (int half = 0; half < 2; ++half) {
        Vec front[2], back[2], columns[4];
        zip_pieces<kPairBytes>(pieces[half][0], pieces[half][1], front[0], front[1]);
        zip_pieces<kPairBytes>(pieces[half][2], pieces[half][3], back[0], back[1]);
        zip_pieces<2 * kPairBytes>(front[0], back[0], columns[0], columns[1]);
        zip_pieces<2 * kPairBytes>(front[1], back[1], columns[2], columns[3]);
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
          if constexpr (is_code(dtype)) {
            Vec earlier, later;
            widen_fp8(columns[i], earlier, later);
            add(earlier, 0), add(later, 1);
          } else {
            add(columns[i], i);
          }
        }
      }
    }
    UNROLLED_FOR (int r = 0; r < R; ++r)
      store(group.results + r * kTileKeys + j,
            (kChains == 2 ? sums[r][0] + sums[r][kChains - 1] : sums[r][0]) * scale);
  }
  shared_fetcher = fetcher;
}

// results[r] += weights[r] . values, for R rows and N times 2 * kLanes columns from `column` on.
// Each two vectors of results are in the order that `zip_pieces` leaves.
template <Dtype dtype, int R, int N>
void weigh_pairs(const char* const* values, int first, int stop, int64_t column, int64_t dim,
                 const RowGroup& group, SlabFetcher& shared_fetcher) {
  constexpr int kBytes = 2 * kLanes * item_size(dtype);
  SlabFetcher fetcher = shared_fetcher;
  const int sharing = group.sharing;
  const int64_t byte = column * item_size(dtype);
  const float* weights = group.factors + first / 2;
  Vec sums[R][2 * N] = {};
  for (int j = first; j < stop; j += 2, ++weights) {
    fetcher.advance<N * kBytes>(sharing);
    Vec columns[2 * N];
    UNROLLED_FOR (int n = 0; n < N; ++n) {
      const char *even = values[j] + byte + n * kBytes, *odd = values[j + 1] + byte + n * kBytes;
      if constexpr (is_code(dtype))
        widen_fp8(load_zipped_bytes(even, odd), columns[2 * n], columns[2 * n + 1]);
      else
        zip_pieces<2>(load(even), load(odd), columns[2 * n], columns[2 * n + 1]);
    }
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      const Vec pair = splat(weights[r * kTileKeys]);
      UNROLLED_FOR (int c = 0; c < 2 * N; ++c) sums[r][c] = dot_pairs(columns[c], pair, sums[r][c]);
    }
  }
  UNROLLED_FOR (int r = 0; r < R; ++r)
    UNROLLED_FOR (int c = 0; c < 2 * N; ++c) {
      float* sum = group.results + r * dim + column + c * kLanes;
      store(sum, load(sum) + sums[r][c]);
    }
  shared_fetcher = fetcher;
}

// decode_products.h says what each function is for.
class DecodeProducts {
 public:
  static bool takes(const Problem& p) {
    const int size = item_size(p.k.dtype);
    return p.q.dtype == Dtype::kBFloat16 && p.k.dtype == p.v.dtype &&
           (p.k.dtype == Dtype::kBFloat16 || p.k.dtype == Dtype::kFloat8) &&
           p.k.strides[3] == size && p.v.strides[3] == size && p.head_dim * size % 32 == 0 &&
           p.value_dim % (2 * kLanes) == 0;
  }

  DecodeProducts(const Problem& p, int rows, int, Scratch& scratch)
      : k(p.k, p.head_dim), v(p.v, p.value_dim), p_(p), rows_(rows), zeros_(scratch.take(v.dim)) {}

  int64_t query_floats() const { return k.padded; }

  void read_queries(Row row, float* to) {
    for (int r = 0; r < rows_; ++r, ++row)
      for (int64_t d = 0; d < k.dim; ++d)
        std::memcpy(reinterpret_cast<char*>(to + d / 2 * rows_ + r) + d % 2 * 2, row.in(p_.q, d),
                    2);
    std::fill_n(zeros_, v.dim, 0.f);
  }

  void score(const Pass& pass, const float* queries, float* scores) const {
    const int first = pass.first_key & -kLanes, stop = pass.stop_key;
    const char* keys[kTileKeys];
    for (int j = first; j < stop; ++j) keys[j] = pass.tokens[j];
    for (int j = stop; j % kLanes; ++j) keys[j] = keys[stop - 1];
    pass.fetch_scattered(k.bytes);
    SlabFetcher fetcher(pass, k.bytes);
    for_each_group([&](auto dtype, int row, auto rows, int sharing) {
      score_pairs<dtype.value, rows.value>(
          keys, first, stop, k.bytes, p_.scale,
          {queries + row, rows_, scores + row * kTileKeys, sharing}, fetcher);
    });
  }

  static ANYATTN_INLINE void store_weights(float* row, int key, Vec first, Vec second) {
    store(row + key / 2, round_in_order(first, second));
  }

  void add_values(const Pass& pass, const float* weights, float* weighted) const {
    // A key outside the pass may make up a pair. Its weight of 0 would not stop a NaN.
    const int first = pass.first_key & -2, stop = (pass.stop_key + 1) & -2;
    const char* values[kTileKeys];
    const char* const zeros = reinterpret_cast<const char*>(zeros_);
    values[first] = values[stop - 1] = zeros;
    for (int j = pass.first_key; j < pass.stop_key; ++j)
      values[j] = pass.blanked >> j & 1 ? zeros : pass.tokens[j];
    pass.fetch_scattered(v.bytes);
    SlabFetcher fetcher(pass, v.bytes);
    for_each_group([&](auto dtype, int row, auto rows, int sharing) {
      constexpr int kMost = rows.value <= 4 ? 2 : 1;
      const RowGroup group{weights + row * kTileKeys, kTileKeys, weighted + row * v.dim, sharing};
      for (int64_t d = 0; d < v.dim; d += kMost * 2 * kLanes) {
        const auto weigh = v.dim - d > 2 * kLanes
                               ? weigh_pairs<dtype.value, decltype(rows)::value, kMost>
                               : weigh_pairs<dtype.value, decltype(rows)::value, 1>;
        weigh(values, first, stop, d, v.dim, group, fetcher);
      }
    });
  }

  void finish(float* weighted) const {
    for (float* x = weighted; x < weighted + rows_ * v.dim; x += 2 * kLanes) {
      float zipped[2][kLanes];
      std::memcpy(zipped, x, sizeof zipped);
      for (int i = 0; i < 2 * kLanes; i += 4) std::copy_n(zipped[i / 4 % 2] + i / 8 * 4, 4, x + i);
    }
  }

  const DecodeOperand k, v;

 private:
  static constexpr int kGroupRows = 8;

  // Calls f(dtype, first row, row count, sharing) for one group of rows or for two.
  template <class F>
  ANYATTN_INLINE void for_each_group(F f) const {
    const int sharing = rows_ > kGroupRows, most = (rows_ + sharing) >> sharing;
    for (int row = 0; row < rows_; row += most)
      with_constant<kGroupRows>(std::min(most, rows_ - row), [&](auto rows) {
        if (p_.k.dtype == Dtype::kFloat8)
          f(std::integral_constant<Dtype, Dtype::kFloat8>{}, row, rows, sharing);
        else
          f(std::integral_constant<Dtype, Dtype::kBFloat16>{}, row, rows, sharing);
      });
  }

  const Problem& p_;
  const int rows_;
  float* const zeros_;
};
