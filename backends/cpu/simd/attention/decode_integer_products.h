// The decode kernel's two products on int8 and int4, in integers. A row's query, and its weights
// within one tile, are rounded to 16-bit *factors*. So their error is a 256th of int8's own, and an
// attention sink costs other tiles nothing. A build defines these:
//
//   Quads                           four codes in each lane
//   quads_of_bytes(x)               from int8; quads_of_halves(x, low, high) from int4, unsigned
//   load_columns(rows, byte)        in lane i, byte + i of each of four rows
//   store_factors(to, x)            kLanes factors, in the form that `add_products` takes
//   add_products<has_dot>(sums, quads, factors)    in each lane, adds code i times factor
//                                   kFactorOfByte[i]; `total_of` gives the QuadSums as integers
//   kNeedsDot, kHasBothKinds        whether it needs `has_integer_dot`, and whether it may use it

constexpr float kLargestFactor = 127 * 256;  // Each of its two signed bytes can hold its part.

// What turns sums of codes times factors into floats.
struct FactorScale {
  float unit;
  int32_t total;  // of the factors, for int4's codes, which exceed their values

  template <Dtype dtype>
  ANYATTN_INLINE Vec of(Ints sums) const {
    if (dtype == Dtype::kInt8) return __builtin_convertvector(sums, Vec) * unit;
    return __builtin_convertvector(2 * sums - 15 * total, Vec) * (unit / 2);
  }
};

// Rounds whole vectors of floats. No sum of their products with codes can overflow.
inline FactorScale round_to_factors(const float* x, int64_t count, int16_t* to) {
  Vec top = {}, sizes = {};
  for (int64_t i = 0; i < count; i += kLanes)
    top = max(top, abs(load(x + i))), sizes += abs(load(x + i)) * (1 / 256.f);
  const float size = sum_of_lanes(sizes), largest = std::max(max_of_lanes(top), size);
  const bool is_usable = size < INFINITY && largest >= FLT_MIN;
  const float inverse = 1 / largest;
  Ints totals = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    // Adding a large power of two leaves the rounded number in a float's last bits.
    const Vec scaled = is_usable ? load(x + i) * inverse * kLargestFactor : Vec{};
    const Ints factors = (Ints)(scaled + 0x1.8p23f) - (Ints)splat(0x1.8p23f);
    store_factors(to + i, factors);
    totals += factors;
  }
  const float total = sum_of_lanes(__builtin_convertvector(totals, Vec));
  return {size < INFINITY ? largest / kLargestFactor : NAN, static_cast<int32_t>(total)};
}

// The rows that one pass serves.
struct FactorRows {
  const int16_t* factors;
  int64_t stride;
  const FactorScale* scales;
  float* results;  // [row][key] or [row][padded dim]
  int sharing;     // 1 if another group takes half of the fetching
};

// How many vectors of sums each of R rows can keep in registers, which then share its factors.
template <int R>
constexpr int kSumsEach = kRegisters / 2 / (R * sizeof(QuadSums) / sizeof(Vec));

// results[r][j] = query r . key j, for R rows and N vectors of keys at a time. The keys are
// transposed into the lanes once for all the rows, so no score needs a sum of lanes.
template <Dtype dtype, int R, int N, bool has_dot>
void score_codes(const char* const* keys, int first, int stop, int64_t bytes,
                 const FactorRows& rows, SlabFetcher& shared_fetcher) {
  SlabFetcher fetcher = shared_fetcher;
  const int64_t stride = rows.stride;
  for (int j = first; j < stop; j += N * kLanes) {
    QuadSums sums[R][N] = {};
    const int16_t* factors = rows.factors;
    const auto add = [&](const Quads(&codes)[N]) __attribute__((always_inline)) {
      UNROLLED_FOR (int r = 0; r < R; ++r)
        UNROLLED_FOR (int n = 0; n < N; ++n)
          add_products<has_dot>(sums[r][n], codes[n], factors + r * stride);
      factors += 4;
    };
    for (int64_t byte = 0; byte < bytes; byte += 32) {
      fetcher.advance<N * kLanes * 16>(rows.sharing);
      Vec words[8][N];
      UNROLLED_FOR (int n = 0; n < N; ++n) {
        Vec pieces[2][4];
        UNROLLED_FOR (int i = 0; i < 4; ++i)
          load_pieces(keys + j + n * kLanes + i, byte, pieces[0][i], pieces[1][i]);
        UNROLLED_FOR (int half = 0; half < 2; ++half) {
          Vec front[2], back[2];
          zip_pieces<4>(pieces[half][0], pieces[half][1], front[0], front[1]);
          zip_pieces<4>(pieces[half][2], pieces[half][3], back[0], back[1]);
          UNROLLED_FOR (int i = 0; i < 2; ++i)
            zip_pieces<8>(front[i], back[i], words[4 * half + 2 * i][n],
                          words[4 * half + 2 * i + 1][n]);
        }
      }
      UNROLLED_FOR (int i = 0; i < 8; ++i) {
        Quads even[N], odd[N];
        UNROLLED_FOR (int n = 0; n < N; ++n) {
          if constexpr (dtype == Dtype::kInt8) even[n] = quads_of_bytes((Bits)words[i][n]);
          if constexpr (dtype == Dtype::kInt4) quads_of_halves((Bits)words[i][n], even[n], odd[n]);
        }
        add(even);
        if constexpr (dtype == Dtype::kInt4) add(odd);
      }
    }
    UNROLLED_FOR (int r = 0; r < R; ++r)
      UNROLLED_FOR (int n = 0; n < N; ++n)
        store(rows.results + r * kTileKeys + j + n * kLanes,
              rows.scales[r].template of<dtype>(total_of(sums[r][n])));
  }
  shared_fetcher = fetcher;
}

// results[r] += weights r . values, for R rows and whole groups of keys, N pairs of vectors of
// columns at a time.
template <Dtype dtype, int R, int N, bool has_dot>
void weigh_codes(const char* const* values, int first, int stop, int64_t padded,
                 const FactorRows& rows, SlabFetcher& shared_fetcher) {
  constexpr int kBytes = items_of(dtype, 2 * kLanes);
  SlabFetcher fetcher = shared_fetcher;
  for (int64_t d = 0, byte = 0; d < padded; d += 2 * N * kLanes, byte += N * kBytes) {
    QuadSums sums[R][2 * N] = {};
    for (int j = first; j < stop; j += 4) {
      fetcher.advance<2 * N * kBytes>(rows.sharing);
      const char* const four[] = {values[j + kFactorOfByte[0]], values[j + kFactorOfByte[1]],
                                  values[j + kFactorOfByte[2]], values[j + kFactorOfByte[3]]};
      Quads codes[2 * N];
      UNROLLED_FOR (int c = 0; c < 2 * N; ++c) {
        if (dtype == Dtype::kInt8)
          codes[c] = quads_of_bytes(load_columns(four, byte + c * kLanes));
        else if (c % 2 == 0)
          quads_of_halves(load_columns(four, byte + c / 2 * kLanes), codes[c], codes[c | 1]);
      }
      UNROLLED_FOR (int r = 0; r < R; ++r)
        UNROLLED_FOR (int c = 0; c < 2 * N; ++c)
          add_products<has_dot>(sums[r][c], codes[c], rows.factors + r * kTileKeys + j);
    }
    UNROLLED_FOR (int r = 0; r < R; ++r)
      UNROLLED_FOR (int c = 0; c < 2 * N; c += 2) {
        Vec low = rows.scales[r].template of<dtype>(total_of(sums[r][c]));
        Vec high = rows.scales[r].template of<dtype>(total_of(sums[r][c + 1]));
        if (dtype == Dtype::kInt4) zip(low, high, low, high);
        float* const sum = rows.results + r * padded + d + c * kLanes;
        store(sum, load(sum) + low);
        if (N > 1 || d + kLanes < padded) store(sum + kLanes, load(sum + kLanes) + high);
      }
  }
  shared_fetcher = fetcher;
}

// decode_products.h says what each function is for.
class IntegerProducts {
 public:
  static bool takes(const Problem& p) {
    return is_integer(p.k.dtype) && is_integer(p.v.dtype) && p.k.strides[3] == 1 &&
           p.v.strides[3] == 1 && p.head_dim <= kWidest && (!kNeedsDot || has_integer_dot());
  }

  IntegerProducts(const Problem& p, int rows, int, Scratch& scratch)
      : k(p.k, p.head_dim),
        v(p.v, p.value_dim),
        p_(p),
        rows_(rows),
        has_dot_(kHasBothKinds && has_integer_dot()),
        key_bytes_(round_up(k.bytes, 32)),
        value_bytes_(round_up(v.bytes, items_of(p.v.dtype, 2 * kLanes))),
        factors_(p.k.dtype == Dtype::kInt4 ? 2 * key_bytes_ : key_bytes_),
        query_(scratch.take(2 * factors_)),
        staged_(reinterpret_cast<char*>(
            scratch.take(kTileKeys / sizeof(float) * std::max(key_bytes_, value_bytes_)))) {}

  // A head has its rows' scales, and then their factors.
  int64_t query_floats() const { return kScaleFloats + factors_ / 2; }

  void read_queries(Row row, float* to) {
    float* const ordered = query_ + factors_;
    for (int r = 0; r < rows_; ++r, ++row) {
      std::fill_n(query_, factors_, 0.f);
      read_query(row, p_.q, query_);
      for (int64_t i = 0; i < factors_; ++i) {
        // Four bytes of int4 give their low halves, and then their high ones.
        const int64_t d = p_.k.dtype == Dtype::kInt4 ? i / 8 * 8 + i % 4 * 2 + i / 4 % 2 : i;
        ordered[i / 4 * 4 + kFactorOfByte[i % 4]] = query_[d];
      }
      int16_t* const factors = reinterpret_cast<int16_t*>(to + rows_ * kScaleFloats) + r * factors_;
      const FactorScale scale = round_to_factors(ordered, factors_, factors);
      std::memcpy(to + r * kScaleFloats, &scale, sizeof scale);
    }
  }

  void score(const Pass& pass, const float* queries, float* scores) {
    const int first = pass.first_key & -(kKeyVectors * kLanes), stop = pass.stop_key;
    const char* keys[kTileKeys];
    find_tokens(pass, k, key_bytes_, first, stop, keys);
    for (int j = stop; j % (kKeyVectors * kLanes); ++j) keys[j] = keys[stop - 1];
    FactorScale scales[kDecodeRows];
    std::memcpy(scales, queries, rows_ * sizeof(FactorScale));
    const auto* const factors = reinterpret_cast<const int16_t*>(queries + rows_ * kScaleFloats);
    SlabFetcher fetcher(pass, k.bytes);
    for_each_group(p_.k.dtype, [&](auto dtype, int row, auto rows, auto has_dot, int sharing) {
      score_codes<dtype.value, rows.value, kKeyVectors, has_dot.value>(
          keys, first, stop, key_bytes_,
          {factors + row * factors_, factors_, scales + row, scores + row * kTileKeys, sharing},
          fetcher);
    });
  }

  static ANYATTN_INLINE void store_weights(float* row, int key, Vec first, Vec second) {
    store(row + key, first), store(row + key + kLanes, second);
  }

  // Codes are finite, so a weight of 0 hides its key. A slab starts at a whole vector of keys.
  void add_values(const Pass& pass, const float* weights, float* weighted) {
    const int first = pass.first_key & -4, stop = (pass.stop_key + 3) & -4;
    const char* values[kTileKeys];
    find_tokens(pass, v, value_bytes_, first, stop, values);
    const int low = first & -kLanes, count = static_cast<int>(round_up(stop - low, kLanes));
    int16_t factors[kDecodeRows * kTileKeys];
    FactorScale scales[kDecodeRows];
    for (int r = 0, at = low; r < rows_; ++r, at += kTileKeys)
      scales[r] = round_to_factors(weights + at, count, factors + at);
    SlabFetcher fetcher(pass, v.bytes);
    for_each_group(p_.v.dtype, [&](auto dtype, int row, auto rows, auto has_dot, int sharing) {
      constexpr int kMost = kRegisters == 32 && kSumsEach<rows.value> >= 4 ? 2 : 1;
      const auto weigh = v.padded % (2 * kMost * kLanes)
                             ? weigh_codes<dtype.value, rows.value, 1, has_dot.value>
                             : weigh_codes<dtype.value, rows.value, kMost, has_dot.value>;
      weigh(
          values, first, stop, v.padded,
          {factors + row * kTileKeys, kTileKeys, scales + row, weighted + row * v.padded, sharing},
          fetcher);
    });
  }

  void finish(float*) const {}

  const DecodeOperand k, v;

 private:
  static constexpr int kGroupRows = kLanes == 16 ? 8 : 4;
  static constexpr int kKeyVectors = kRegisters == 32 ? 2 : 1;
  static constexpr int kScaleFloats = sizeof(FactorScale) / sizeof(float);
  static constexpr int64_t kWidest = 1024;  // Beyond it, factors must be too small to sum.

  // Tokens that aren't whole vectors wide are copied, since the last could end its array.
  void find_tokens(const Pass& pass, const DecodeOperand& x, int64_t bytes, int first, int stop,
                   const char** tokens) {
    pass.fetch_scattered(x.bytes);
    for (int j = first; j < stop; ++j) tokens[j] = pass.tokens[j];
    for (int j = first; bytes != x.bytes && j < stop; ++j) {
      char* const copy = staged_ + j * bytes;
      std::memset(copy + x.bytes, 0, bytes - x.bytes);
      tokens[j] = static_cast<char*>(std::memcpy(copy, tokens[j], x.bytes));
    }
  }

  // Calls f(dtype, first row, row count, has_dot, sharing) for each group of rows.
  template <class F>
  ANYATTN_INLINE void for_each_group(Dtype codec, F f) const {
    const int groups = (rows_ + kGroupRows - 1) / kGroupRows, most = (rows_ + groups - 1) / groups;
    for (int row = 0; row < rows_; row += most)
      with_constant<kGroupRows>(std::min(most, rows_ - row), [&](auto rows) {
        const auto run = [&](auto has_dot) {
          if (codec == Dtype::kInt8)
            f(std::integral_constant<Dtype, Dtype::kInt8>{}, row, rows, has_dot, groups > 1);
          else
            f(std::integral_constant<Dtype, Dtype::kInt4>{}, row, rows, has_dot, groups > 1);
        };
        has_dot_ ? run(std::bool_constant<kHasBothKinds>{}) : run(std::false_type{});
      });
  }

  const Problem& p_;
  const int rows_;
  const bool has_dot_;
  const int64_t key_bytes_, value_bytes_;  // padded to what the products read at a time
  const int64_t factors_;                  // of a query
  float* const query_;
  char* const staged_;
};
