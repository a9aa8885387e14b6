// The decode kernel's two products, in float32. They read a tile of K or V in place.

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

// scores[r][j] = queries[r] . key j, for R rows and whole groups of keys. A pass that shares the
// keys with others fetches for half of them only.
template <class Format, int R, bool shared>
void score_keys(const Pass& pass, const float* queries, int64_t dim, float* scores) {
  static_assert(Tile::kGroup == 4);
  const Tokens tokens = pass.tokens;
  const int64_t ahead_stride = pass.ahead_stride, gap = pass.ahead_gap;
  const int64_t* const scattered = pass.scattered;
  uintptr_t ahead = pass.ahead;
  for (int j = pass.first_key & -4, stop = pass.stop_key; j < stop; j += 4) {
    const char* const keys[] = {tokens[j], tokens[j + 1], tokens[j + 2], tokens[j + 3]};
    uintptr_t later[shared ? 2 : 4];
    UNROLLED_FOR (int i = 0; i < (shared ? 2 : 4); ++i)
      later[i] = scattered ? reinterpret_cast<uintptr_t>(tokens.base + scattered[j + i])
                           : ahead + i / 2 * ahead_stride + i % 2 * gap;
    Vec sums[R][4] = {};
    for (int64_t d = 0, byte = 0; d < dim; d += Format::kVectors * kLanes, byte += Format::kBytes) {
      UNROLLED_FOR (int i = 0; i < (shared ? 2 : 4); ++i) fetch(later[i] + byte);
      UNROLLED_FOR (int part = 0; part < Format::kVectors; ++part) {
        Vec query[R];
        UNROLLED_FOR (int r = 0; r < R; ++r) query[r] = load(queries + r * dim + d + part * kLanes);
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
          const Vec key = Format::vector(keys[i] + byte, part);
          UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][i] = fma(query[r], key, sums[r][i]);
        }
      }
    }
    if (scattered)  // A key that isn't aligned ends in one more line.
      for (const uintptr_t key : later)
        fetch(key + dim / (Format::kVectors * kLanes) * Format::kBytes - 1);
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
    for (; pass.scattered && j < pass.stop_key; ++j) {
      const uintptr_t later = reinterpret_cast<uintptr_t>(pass.tokens.base + pass.scattered[j]);
      fetch(later + N * Format::kBytes - 1);
      add(j, later);
    }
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

// The products of one KV head's rows, whose queries and sums are [row][padded dim], and whose
// scores and weights are [row][key].
class DecodeProducts {
 public:
  struct Operand : DecodeOperand {
    bool in_place, in_pairs;

    Operand(const View& view, int64_t dim)
        : DecodeOperand(view, dim),
          in_place(view.strides[3] == item_size(view.dtype) && view.dtype != Dtype::kInt4 &&
                   dim % (item_size(view.dtype) == 1 ? 2 * kLanes : kLanes) == 0),
          in_pairs(view.dtype == Dtype::kBFloat16 && dim % (2 * kLanes) == 0) {}
  };

  DecodeProducts(const Problem& p, int rows, int slab_keys, Scratch& scratch)
      : k(p.k, p.head_dim),
        v(p.v, p.value_dim),
        rows_(rows),
        slab_keys_(slab_keys),
        packed_(scratch.take(kTileKeys * std::max(k.padded, v.padded))) {}

  int64_t query_floats() const { return k.padded; }  // for each row

  // Reads the queries from `row` on, in the form that `score` takes.
  void read_queries(Row row, float* to) {
    for (int r = 0; r < rows_; ++r, ++row) read_query(row, row.p.q, to + r * k.padded);
    if (k.in_pairs) reorder_pairs(to, rows_ * k.padded, false);
  }

  // It may also write scores outside the pass, within a vector of its keys.
  void score(const Pass& whole, const float* queries, float* scores) {
    read_slab(k, whole,
              [&](auto format, const Pass& pass) { score_as(format, pass, queries, scores); });
  }

  // Puts two vectors of a row's weights in the form that `add_values` takes, in place of the scores
  // up to theirs.
  static ANYATTN_INLINE void store_weights(float* row, int key, Vec first, Vec second) {
    store(row + key, first), store(row + key + kLanes, second);
  }

  void add_values(const Pass& whole, const float* weights, float* weighted) {
    read_slab(v, whole, [&](auto format, const Pass& pass) {
      add_values_as(format, pass, weights, weighted);
    });
  }

  // Puts the columns of the sums in order.
  void finish(float* weighted) const {
    if (v.in_pairs) reorder_pairs(weighted, rows_ * v.padded, true);
  }

  const Operand k, v;

 private:
  // A register tile has up to this many rows, by 4 keys or 4 vectors of columns; or twice as many
  // rows by 2 vectors.
  static constexpr int kTileRows = kRegisters == 32 ? 4 : 2;

  // Calls f(format, pass), with a pass whose tokens can be read as whole vectors.
  template <class F>
  ANYATTN_INLINE void read_slab(const Operand& x, Pass pass, F f) {
    if (x.in_place && x.in_pairs && !pass.blanked) return f(BFloat16Pairs{}, pass);
    if (x.in_place && !pass.blanked)
      return with_stored_dtype(x.view.dtype, [&](auto dtype) { f(Plain<dtype.value>{}, pass); });
    pass.fetch_scattered(bytes_to_fetch(x.view, x.dim)), pass.scattered = nullptr;
    const int first = pass.first_key / Tile::kGroup * Tile::kGroup;
    const int stop = static_cast<int>(round_up(pass.stop_key, Tile::kGroup));
    pack_tile(x.view, {pass.tokens.base, pass.tokens.offsets + first}, stop - first, x.dim, packed_,
              x.padded);
    if (x.in_pairs) reorder_pairs(packed_, (stop - first) * x.padded, false);
    for (int j = first; j < stop; ++j)
      if (pass.blanked >> j & 1) std::fill_n(packed_ + (j - first) * x.padded, x.padded, 0.f);
    int64_t offsets[kTileKeys];
    for (int j = first; j < stop; ++j) offsets[j] = (j - first) * x.padded * sizeof(float);
    pass.tokens = {reinterpret_cast<char*>(packed_), offsets};
    f(Plain<Dtype::kFloat32>{}, pass);
  }

  // Calls f(pass, first row, constant row count) for each group of up to N rows, over `parts` times
  // `columns` columns. Where the later slab's halves are runs of memory, the passes fetch them in
  // order, each an equal share.
  template <int N, class F>
  ANYATTN_INLINE void for_each_group(const Operand& x, Pass pass, int64_t first_column,
                                     int64_t columns, int64_t parts, F f) const {
    const int size = item_size(x.view.dtype), groups = (rows_ + N - 1) / N;
    const bool is_one_run = pass.ahead_stride == x.bytes;
    const int pairs = slab_keys_ / 2;
    pass.ahead += first_column * size * (is_one_run ? pairs : 1);
    if (is_one_run) pass.ahead_stride = columns * size;
    if (is_one_run && groups > 1)
      pass.ahead_stride = static_cast<uint32_t>(columns * size) / groups;
    pass.ahead_part = is_one_run ? pass.ahead_stride * pairs : columns * size;
    if (groups == 1) return with_constant<N>(rows_, [&](auto rows) { f(pass, 0, rows); });
    for (int group = 0, first = 0; group < groups; ++group) {
      const int rows = (rows_ - first) / (groups - group);
      with_constant<N>(rows, [&](auto constant) { f(pass, first, constant); });
      pass.ahead += is_one_run ? parts * pass.ahead_part : pass.ahead_stride;
      first += rows;
    }
  }

  template <class Format>
  void score_as(Format, const Pass& whole, const float* queries, float* scores) {
    for_each_group<kTileRows>(k, whole, 0, k.dim, 1, [&](Pass pass, int first, auto rows) {
      if (pass.scattered && first) pass.scattered += 2;  // The other half of each four keys.
      const auto run = rows_ > kTileRows ? score_keys<Format, rows.value, true>
                                         : score_keys<Format, rows.value, false>;
      run(pass, queries + first * k.padded, k.padded, scores + first * kTileKeys);
    });
  }

  template <class Format>
  void add_values_as(Format, const Pass& whole, const float* weights, float* weighted) {
    if (rows_ <= kTileRows)
      add_columns<Format, kTileRows, 4 * kLanes>(whole, weights, weighted);
    else
      add_columns<Format, 2 * kTileRows, 2 * kLanes>(whole, weights, weighted);
  }

  template <class Format, int max_rows, int max_columns>
  void add_columns(const Pass& whole, const float* weights, float* weighted) {
    constexpr int kRead = Format::kVectors * kLanes;
    // Groups of rows take turns at each few columns, unless those are sure to stay in L1.
    const bool sweeps = rows_ <= max_rows || slab_keys_ < kTileKeys;
    for (int64_t d = 0; d < v.padded;) {
      const int64_t left = v.padded - d, width = std::min<int64_t>(max_columns, left);
      const int64_t parts = sweeps ? std::max<int64_t>(left / max_columns, 1) : 1;
      for_each_group<max_rows>(v, whole, d, width, parts, [&](Pass pass, int first, auto rows) {
        pass.tokens.base += d / kRead * Format::kBytes;
        with_constant<max_columns / kRead>(width / kRead, [&](auto reads) {
          weigh_values<Format, decltype(rows)::value, reads.value>(
              pass, parts, weights + first * kTileKeys, v.padded, weighted + first * v.padded + d);
        });
      });
      d += parts * width;
    }
  }

  const int rows_, slab_keys_;
  float* const packed_;  // for a K or V that can't be read as whole vectors
};
