// A tile of K and V packed as `Terms`, and its products with blocks of rows. A block's operands
// and results are stored as [n][kBlockRows]. Weights and results are floats.
//
// Attention and its mass use only `pack`, `dot_keys` and `add_values`. The derivatives also read
// the packed tile, and multiply with tiles of their own.
class BlockProducts {
 public:
  // The register tile is kVectors by kSteps sums, beside kVectors operands and one scalar.
  static constexpr int kVectors = 3;
  static constexpr int kSteps = kRegisters / 4;
  static constexpr int kBlockRows = kVectors * kLanes;

  // Which keys of a tile each of a block's rows sees.
  struct Seen {
    KeySpan keys{1};
    uint64_t by_all = 0;
    // These are each row's low and high halves. They are stale if all rows see all of `keys`.
    uint32_t by_row[2][kBlockRows] = {};

    // Whether a key from `first` up to `stop` is hidden from a row.
    bool hides_any(int64_t first, int64_t stop) const {
      return bit_range(first, stop, kTileKeys) & ~by_all;
    }
    // All ones for those that see key j, among kLanes rows.
    Bits rows_that_see(int64_t j, int lane) const {
      if (by_all >> j & 1) return ~Bits{};
      if (j < keys.first || j >= keys.stop) return Bits{};
      return (Bits)((load<Bits>(by_row[j / 32] + lane) & 1u << j % 32) != 0);
    }
  };

  // Each tile will serve up to `blocks` blocks.
  BlockProducts(const Problem& p, const Task& task, int blocks, Scratch& scratch)
      : shares_keys(Terms::kPerLane == 1 && p.has_v_in_k()),
        head_dim(round_up(p.head_dim, kPadding)),
        value_dim(round_up(p.value_dim, kPadding)),
        // Not a power of two, or a column of V would fall into a few cache sets.
        value_stride((shares_keys ? head_dim : value_dim) | 16),
        key_stride(shares_keys ? value_stride : head_dim / Terms::kPerLane),
        packed_keys(scratch.take(kTileKeys * key_stride)),
        packed_values(shares_keys ? packed_keys : scratch.take(kTileKeys * value_stride)),
        p_(p),
        sequence_(task.sequence),
        kv_head_(task.kv_head),
        most_terms_(p.rows_together(task.sequence) <= kDecodeRows ? 16 : 128),
        weights_(scratch.take(Terms::kPerLane > 1 ? kTileKeys * kBlockRows : 0)),
        center_(scratch.take(p.key_centers ? head_dim : 0)),
        key_bytes_(bytes_to_fetch(p.k, p.head_dim)),
        value_bytes_(p.has_v_in_k() ? 0 : bytes_to_fetch(p.v, p.value_dim)),
        prefetch_step_(
            static_cast<int>(ceil_div(kTileKeys * kSteps, blocks * (kTileKeys + value_dim)))) {}

  // Reads a row's query, padded to whole vectors.
  void query_of(const Row& row, float* to) const {
    if (Terms::kScalesQueries) return read_query(row, p_.q, to);
    read_row(p_.q, row.in(p_.q), p_.head_dim, to);
  }
  // What a product with those queries must be multiplied by.
  float query_scale() const { return Terms::kScalesQueries ? 1 : p_.scale; }

  // Converts a tile. Until the next call, the products fetch `next` as they go.
  void pack(const Tile& tile, const Tile& next) {
    ahead_ = &next, prefetched_ = 0;
    Terms::pack_along(p_.k, tile.keys(p_, kv_head_), tile.count, p_.head_dim, packed_keys,
                      key_stride);
    if (p_.k_scales)
      scale_tile(p_.k_scales, p_.k.dtype, tile, p_.head_dim, packed_keys, key_stride);
    if (p_.key_centers) add_centers(tile);
    if (!p_.v || shares_keys) return;
    Terms::pack_across(p_.v, tile.values(p_, kv_head_), tile.count, p_.value_dim, packed_values,
                       value_stride);
    if (p_.v_scales)
      scale_tile(p_.v_scales, p_.v.dtype, tile, p_.value_dim, packed_values, value_stride);
  }

  // to[j] = lanes . key j
  template <int N>
  void dot_keys(const float* lanes, KeySpan keys, float* to) {
    dot<N>(lanes, packed_keys, key_stride, p_.head_dim, keys, to, query_scale());
  }

  // lanes = lanes * decay + the sum over keys of weights[j] * value j.
  template <int N>
  void add_values(float* lanes, const Vec* decay, const float* weights, const Seen& seen) {
    add_weighted<N>(lanes, decay, weights, packed_values, value_stride, p_.value_dim, seen);
  }

  // to[j] = scale * lanes . rows[j], for a block's lanes and an operand along a tile's rows. Whole
  // register tiles may reach past `keys`. Nothing reads what they leave there.
  template <int N>
  void dot(const float* lanes, const float* rows, int64_t stride, int64_t dim, KeySpan keys,
           float* to, float scale = 1) {
    const int64_t depth = ceil_div(dim, Terms::kPerLane);
    const int64_t part = dim <= most_terms_ ? depth : ceil_div(depth, ceil_div(dim, most_terms_));
    dot_part<N, false>(lanes, rows, stride, part, keys, to, scale);
    for (int64_t d = part; d < depth; d += part)
      dot_part<N, true>(lanes + d * kBlockRows, rows + d, stride, std::min(part, depth - d), keys,
                        to, scale);
  }

  template <int N, bool kAdds>
  __attribute__((noinline)) void dot_part(const float* lanes, const float* rows, int64_t stride,
                                          int64_t depth, KeySpan keys, float* to, float scale) {
    for (int j = keys.first / kSteps * kSteps; j < keys.stop; j += kSteps) {
      prefetch_ahead();
      Vec sums[kSteps][N];
      multiply<Terms::multiply_add>(lanes, kBlockRows, rows + j * stride, stride, 1, depth, sums);
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n) {
          float* sum = to + (j + s) * kBlockRows + n * kLanes;
          if (!Terms::kScalesQueries) sums[s][n] *= scale;
          store(sum, kAdds ? load(sum) + sums[s][n] : sums[s][n]);
        }
    }
  }

  // lanes = lanes * decay + the sum over keys of weights[j] * rows[j], for an operand across a
  // tile's rows. Hidden keys must have weights of 0.
  template <int N>
  __attribute__((noinline)) void add_weighted(float* lanes, const Vec* decay, const float* weights,
                                              const float* rows, int64_t stride, int64_t dim,
                                              const Seen& seen) {
    const KeySpan keys = seen.keys;
    weights = Terms::across(weights, keys.first, keys.stop, N * kLanes, kBlockRows, weights_);
    const int64_t first = keys.first / Terms::kPerLane, stop = ceil_div(keys.stop, Terms::kPerLane);
    const bool hides = seen.hides_any(first * Terms::kPerLane, stop * Terms::kPerLane);
    for (int64_t d = 0; d < dim; d += kSteps) {
      prefetch_ahead();
      Vec sums[kSteps][N];
      multiply<Terms::multiply_add>(weights + first * kBlockRows, kBlockRows,
                                    rows + first * stride + d, 1, stride, stop - first, sums);
      if (hides) {
        // A weight of 0 doesn't stop an infinity or a NaN, which then shows in every row's sum.
        float total = 0;
        UNROLLED_FOR (int s = 0; s < kSteps; ++s) total += sums[s][0][0];
        if (__builtin_expect(!(std::abs(total) < INFINITY), false))
          return add_seen(N, lanes, decay, weights, rows, stride, d, dim, seen);
      }
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n) {
          float* sum = lanes + (d + s) * kBlockRows + n * kLanes;
          store(sum, fma(load(sum), decay[n], sums[s][n]));
        }
    }
  }

  // The operand along a block's rows of a tile of weights. It lasts until the next product.
  const float* weights_along(const float* weights, KeySpan keys, int rows) {
    return Terms::along(weights, keys, rows, kBlockRows, weights_);
  }

  const bool shares_keys;  // Whether the packed keys serve as the values too.
  const int64_t head_dim, value_dim, value_stride, key_stride;  // padded
  float *const packed_keys, *const packed_values;  // operands along and across the keys
  FetchQueue<3 * kBlockRows> biases_ahead;         // which the products fetch too

 private:
  static constexpr int kPadding = std::max(kLanes, kSteps);

  // Finishes `add_weighted` from column d on, with the same sums but for the hidden keys' terms.
  __attribute__((noinline)) static void add_seen(int vectors, float* lanes, const Vec* decay,
                                                 const float* weights, const float* rows,
                                                 int64_t stride, int64_t d, int64_t dim,
                                                 const Seen& seen) {
    const int64_t stop = ceil_div(seen.keys.stop, Terms::kPerLane);
    for (; d < dim; d += kSteps)
      for (int lane = 0; lane < vectors * kLanes; lane += kLanes) {
        Vec sums[kSteps] = {};
        for (int64_t i = seen.keys.first / Terms::kPerLane; i < stop; ++i) {
          const Bits kept = Terms::kept(i, [&](int64_t j) { return seen.rows_that_see(j, lane); });
          UNROLLED_FOR (int s = 0; s < kSteps; ++s)
            sums[s] = Terms::multiply_add((Vec)((Bits)splat(rows[i * stride + d + s]) & kept),
                                          load(weights + i * kBlockRows + lane), sums[s]);
        }
        UNROLLED_FOR (int s = 0; s < kSteps; ++s) {
          float* sum = lanes + (d + s) * kBlockRows + lane;
          store(sum, fma(load(sum), decay[lane / kLanes], sums[s]));
        }
      }
  }

  void scale_tile(const View& view, Dtype codec, const Tile& tile, int64_t dim, float* rows,
                  int64_t stride) {
    float scales[kTileKeys];
    read_scales(view, codec, kv_head_, tile, scales);
    for (int j = 0; j < tile.count; ++j, rows += stride)
      for (int64_t d = 0; d < dim; d += kLanes) store(rows + d, load(rows + d) * scales[j]);
  }

  // Codes are always packed as floats, so a center keeps all of its precision.
  void add_centers(const Tile& tile) {
    for_each_center(p_, sequence_, tile, [&](int64_t center, int first, int stop) {
      read_center(p_, kv_head_, center, center_);
      for (float* key = packed_keys + first * key_stride; first < stop; ++first, key += key_stride)
        for (int64_t d = 0; d < p_.head_dim; d += kLanes)
          store(key + d, load(key + d) + load(center_ + d));
    });
  }

  // Fetches a few more keys and values of the next tile. Spread between register tiles, the
  // requests seldom fill the memory queue and stall the core.
  ANYATTN_INLINE void prefetch_ahead() {
    biases_ahead.fetch_some();
    const int stop = std::min(ahead_->count, prefetched_ + prefetch_step_);
    for (; prefetched_ < stop; ++prefetched_) {
      if (key_bytes_) fetch_bytes(ahead_->keys(p_, kv_head_)[prefetched_], key_bytes_);
      if (value_bytes_) fetch_bytes(ahead_->values(p_, kv_head_)[prefetched_], value_bytes_);
    }
  }

  const Problem& p_;
  const int64_t sequence_, kv_head_;
  // A head is summed in parts of so many terms, as rounding piles up. Where the decode kernel gave
  // the lse, the vjp's scores don't share its rounding, so they must be as exact as its own.
  const int64_t most_terms_;
  float* const weights_;  // where `Terms` needs them
  float* const center_;
  const int64_t key_bytes_, value_bytes_;
  const int prefetch_step_;
  const Tile* ahead_ = nullptr;
  int prefetched_ = 0;
};
