// A tile of K and V converted to float32, and its products with blocks of rows. A block's operands
// and results are floats, stored as [n][kBlockRows].
//
// Attention and its mass use only `pack`, `dot_keys` and `add_values`. The derivatives also read
// the converted tile, and multiply with tiles of their own.
class BlockProducts {
 public:
  // The register tile is kVectors by kSteps sums, beside kVectors operands and one scalar.
  static constexpr int kVectors = 3;
  static constexpr int kSteps = kRegisters / 4;
  static constexpr int kBlockRows = kVectors * kLanes;

  // Each tile will serve up to `blocks` blocks.
  BlockProducts(const Problem& p, int64_t kv_head, int blocks, Scratch& scratch)
      : head_dim(round_up(p.head_dim, kPadding)),
        value_dim(round_up(p.value_dim, kPadding)),
        // Not a power of two, or a column of V would fall into a few cache sets.
        value_stride(value_dim | 16),
        packed_keys(scratch.take(kTileKeys * head_dim)),
        packed_values(scratch.take(kTileKeys * value_stride)),
        p_(p),
        kv_head_(kv_head),
        key_bytes_(bytes_to_fetch(p.k, p.head_dim)),
        value_bytes_(bytes_to_fetch(p.v, p.value_dim)),
        prefetch_step_(
            static_cast<int>(ceil_div(kTileKeys * kSteps, blocks * (kTileKeys + value_dim)))) {}

  // Converts a tile. Until the next call, the products fetch `next` as they go.
  void pack(const Tile& tile, const Tile& next) {
    ahead_ = &next, prefetched_ = 0;
    pack_tile(p_.k, tile.keys(p_, kv_head_), tile.count, p_.head_dim, packed_keys, head_dim);
    if (p_.k_scales) scale_tile(p_.k_scales, tile, p_.head_dim, packed_keys, head_dim);
    if (!p_.v) return;
    pack_tile(p_.v, tile.values(p_, kv_head_), tile.count, p_.value_dim, packed_values,
              value_stride);
    if (p_.v_scales) scale_tile(p_.v_scales, tile, p_.value_dim, packed_values, value_stride);
  }

  // to[j] = lanes . key j
  template <int N>
  void dot_keys(const float* lanes, KeySpan keys, float* to) {
    dot<N>(lanes, packed_keys, head_dim, p_.head_dim, keys, to);
  }

  // lanes = lanes * decay + the sum over keys of weights[j] * value j.
  template <int N>
  void add_values(float* lanes, const Vec* decay, const float* weights, KeySpan keys) {
    add_weighted<N>(lanes, decay, weights, packed_values, value_stride, p_.value_dim, keys);
  }

  // to[j] = lanes . rows[j], for a block's lanes and a tile's rows. Whole register tiles may reach
  // past `keys`. Nothing reads what they leave there.
  // A long head is summed in parts, since rounding piles up over more than 128 terms.
  template <int N>
  void dot(const float* lanes, const float* rows, int64_t stride, int64_t dim, KeySpan keys,
           float* to) {
    const int64_t part = dim <= 128 ? dim : ceil_div(dim, ceil_div(dim, 128));
    dot_part<N, false>(lanes, rows, stride, part, keys, to);
    for (int64_t d = part; d < dim; d += part)
      dot_part<N, true>(lanes + d * kBlockRows, rows + d, stride, std::min(part, dim - d), keys,
                        to);
  }

  template <int N, bool kAdds>
  __attribute__((noinline)) void dot_part(const float* lanes, const float* rows, int64_t stride,
                                          int64_t dim, KeySpan keys, float* to) {
    for (int j = keys.first / kSteps * kSteps; j < keys.stop; j += kSteps) {
      prefetch_ahead();
      Vec sums[kSteps][N];
      multiply(lanes, kBlockRows, rows + j * stride, stride, 1, dim, sums);
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n) {
          float* sum = to + (j + s) * kBlockRows + n * kLanes;
          store(sum, kAdds ? load(sum) + sums[s][n] : sums[s][n]);
        }
    }
  }

  // lanes = lanes * decay + the sum over keys of weights[j] * rows[j].
  template <int N>
  __attribute__((noinline)) void add_weighted(float* lanes, const Vec* decay, const float* weights,
                                              const float* rows, int64_t stride, int64_t dim,
                                              KeySpan keys) {
    weights += keys.first * kBlockRows, rows += keys.first * stride;
    for (int64_t d = 0; d < dim; d += kSteps) {
      prefetch_ahead();
      Vec sums[kSteps][N];
      multiply(weights, kBlockRows, rows + d, 1, stride, keys.stop - keys.first, sums);
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n) {
          float* sum = lanes + (d + s) * kBlockRows + n * kLanes;
          store(sum, fma(load(sum), decay[n], sums[s][n]));
        }
    }
  }

  const int64_t head_dim, value_dim, value_stride;  // padded
  float *const packed_keys, *const packed_values;   // [key][dim]
  FetchQueue<3 * kBlockRows> biases_ahead;          // which the products fetch too

 private:
  static constexpr int kPadding = std::max(kLanes, kSteps);

  void scale_tile(const View& view, const Tile& tile, int64_t dim, float* rows, int64_t stride) {
    float scales[kTileKeys];
    read_scales(p_, view, kv_head_, tile, scales);
    for (int j = 0; j < tile.count; ++j, rows += stride)
      for (int64_t d = 0; d < dim; d += kLanes) store(rows + d, load(rows + d) * scales[j]);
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
  const int64_t kv_head_, key_bytes_, value_bytes_;
  const int prefetch_step_;
  const Tile* ahead_ = nullptr;
  int prefetched_ = 0;
};
