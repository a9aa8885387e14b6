// Flash attention for many rows. Rows lie along the vector lanes, so the softmax needs no
// horizontal sums, and both matmuls multiply whole vectors by single entries of K or V.
//
// A task's rows are cut into blocks. Each tile of K and V is converted once, then serves every
// block from cache. A block's queries, scores and sums are all stored as [n][kBlockRows].
class Prefill {
 public:
  // The register tile is kVectors by kSteps sums, beside kVectors operands and one scalar.
  static constexpr int kVectors = 3;
  static constexpr int kSteps = kRegisters / 4;
  static constexpr int kBlockRows = kVectors * kLanes;

  Prefill(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        blocks_(static_cast<int>(ceil_div(task.rows, kBlockRows))),
        head_dim_(round_up(p.head_dim, kPadding)),
        value_dim_(round_up(p.value_dim, kPadding)),
        // Not a power of two, or a column of V would fall into a few cache sets.
        value_stride_(value_dim_ | 16),
        prefetch_step_(
            static_cast<int>(ceil_div(kTileKeys * kSteps, blocks_ * (kTileKeys + value_dim_)))),
        queries_(scratch.take(blocks_ * head_dim_ * kBlockRows)),
        weighted_(scratch.take(blocks_ * value_dim_ * kBlockRows)),
        peaks_(scratch.take(blocks_ * kBlockRows)),
        totals_(scratch.take(blocks_ * kBlockRows)),
        keys_(scratch.take(kTileKeys * head_dim_)),
        values_(scratch.take(kTileKeys * value_stride_)),
        scores_(scratch.take(kTileKeys * kBlockRows)),
        staging_(scratch.take(kLanes * std::max(head_dim_, value_dim_))),
        bias_(scratch.take(p.bias ? kBlockRows * kTileKeys : 0)) {}

  void run(Pulse& pulse) {
    start_rows();
    Tile tile = tile_at(p_, task_, task_.first_key);
    while (tile.count && !pulse.stopped()) {
      ahead_ = tile_at(p_, task_, tile.stop());
      prefetched_ = 0;
      bool packed = false;
      for (int block = 0; block < blocks_; ++block) {
        const uint64_t visible = find_visible(block, tile);
        if (!visible) continue;
        if (!packed) pack(tile);
        packed = true;
        with_constant<kVectors>(static_cast<int>(ceil_div(rows_of(block), kLanes)), [&](auto n) {
          attend_tile<n.value>(block, tile, KeySpan(visible));
        });
      }
      tile = ahead_;
    }
    finish_rows();
  }

 private:
  static constexpr int kPadding = std::max(kLanes, kSteps);

  int rows_of(int block) const { return std::min(kBlockRows, task_.rows - block * kBlockRows); }

  // Where a row's lane starts, in storage of [block][dim][kBlockRows].
  static float* lane_of(float* storage, int row, int64_t dim) {
    return storage + row / kBlockRows * dim * kBlockRows + row % kBlockRows;
  }

  void start_rows() {
    Row row(p_, task_, 0);
    for (int first = 0; first < task_.rows; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane, ++row) {
        float* query = staging_ + lane * head_dim_;
        if (first + lane < task_.rows)
          read_query(row, query);
        else
          std::memset(query, 0, head_dim_ * sizeof(float));
      }
      float* lanes = lane_of(queries_, first, head_dim_);
      for (int64_t d = 0; d < p_.head_dim; d += kLanes)
        transpose(staging_ + d, head_dim_, lanes + d * kBlockRows, kBlockRows);
      store(peaks_ + first, splat(kLowestPeak));
      store(totals_ + first, Vec{});
    }
    std::memset(weighted_, 0, blocks_ * value_dim_ * kBlockRows * sizeof(float));
  }

  void finish_rows() {
    Row row(p_, task_, 0);
    for (int first = 0; first < task_.rows; first += kLanes) {
      const float* lanes = lane_of(weighted_, first, value_dim_);
      for (int64_t d = 0; d < p_.value_dim; d += kLanes)
        transpose(lanes + d * kBlockRows, kBlockRows, staging_ + d, value_dim_);
      for (int i = first; i < std::min(first + kLanes, task_.rows); ++i, ++row)
        finish_row(task_, i, row, peaks_[i], totals_[i], staging_ + (i - first) * value_dim_);
    }
  }

  void pack(const Tile& tile) {
    pack_tile(p_.k, tile.k, tile.count, p_.head_dim, keys_, head_dim_);
    pack_tile(p_.v, tile.v, tile.count, p_.value_dim, values_, value_stride_);
    if (!p_.slopes.empty()) tile.offsets(key_offsets_);
    if (!p_.k_scales) return;
    scale_tile(p_.k_scales, tile, p_.head_dim, keys_, head_dim_);
    scale_tile(p_.v_scales, tile, p_.value_dim, values_, value_stride_);
  }

  void scale_tile(const View& view, const Tile& tile, int64_t dim, float* rows, int64_t stride) {
    float scales[kTileKeys];
    read_scales(p_, view, task_, tile, scales);
    for (int j = 0; j < tile.count; ++j, rows += stride)
      for (int64_t d = 0; d < dim; d += kLanes) store(rows + d, load(rows + d) * scales[j]);
  }

  // The keys that any of the block's rows sees. Sets `seen_by_all_`, and `seen_` where rows differ.
  uint64_t find_visible(int block, const Tile& tile) {
    const int rows = rows_of(block);
    Row row(p_, task_, block * kBlockRows);
    const int64_t earliest = row.position;
    const int64_t latest = Row(p_, task_, block * kBlockRows + rows - 1).position;
    const uint64_t in_band = tile.keys_between(earliest - p_.left, latest + p_.right);
    seen_by_all_ = tile.keys_between(latest - p_.left, earliest + p_.right);
    if (!in_band || (in_band == seen_by_all_ && !p_.mask && !p_.bias)) return in_band;

    uint64_t any = 0, all = ~uint64_t{0};
    for (int lane = 0; lane < rows; ++lane, ++row) {
      const uint64_t seen = visible_keys(row, tile, p_.bias ? bias_ + lane * kTileKeys : nullptr);
      seen_[0][lane] = static_cast<uint32_t>(seen);
      seen_[1][lane] = static_cast<uint32_t>(seen >> 32);
      any |= seen;
      all &= seen;
    }
    seen_by_all_ = all;
    return any;
  }

  // One step of the online softmax, for a block of N vectors.
  template <int N>
  void attend_tile(int block, const Tile& tile, KeySpan keys) {
    score<N>(queries_ + block * head_dim_ * kBlockRows, keys);
    if (p_.softcap) cap_scores(N, keys);
    if (!p_.slopes.empty()) add_alibi(N, block, tile, keys);
    if (p_.bias) add_bias(N, keys);
    if (bit_range(keys.first, keys.stop, kTileKeys) & ~seen_by_all_) hide_scores(N, keys);
    Vec decay[N];
    exponentiate<N>(block, keys, decay);
    add_values<N>(weighted_ + block * value_dim_ * kBlockRows, keys, decay);
  }

  // sums[s][n] = the sum over i of scalars[s * step_stride + i * depth_stride] * vectors[i][n].
  template <int N>
  static ANYATTN_INLINE void multiply(const float* vectors, const float* scalars,
                                      int64_t step_stride, int64_t depth_stride, int64_t depth,
                                      Vec (&sums)[kSteps][N]) {
    UNROLLED_FOR (int s = 0; s < kSteps; ++s)
      UNROLLED_FOR (int n = 0; n < N; ++n) sums[s][n] = Vec{};
    for (int64_t i = 0; i < depth; ++i, vectors += kBlockRows, scalars += depth_stride) {
      Vec operands[N];
      UNROLLED_FOR (int n = 0; n < N; ++n) operands[n] = load(vectors + n * kLanes);
      UNROLLED_FOR (int s = 0; s < kSteps; ++s) {
        const Vec scalar = splat(scalars[s * step_stride]);
        UNROLLED_FOR (int n = 0; n < N; ++n) sums[s][n] = fma(scalar, operands[n], sums[s][n]);
      }
    }
  }

  // Whole register tiles may reach past `keys`. Nothing reads the scores that they leave there.
  template <int N>
  __attribute__((noinline)) void score(const float* queries, KeySpan keys) {
    for (int j = keys.first / kSteps * kSteps; j < keys.stop; j += kSteps) {
      prefetch_ahead();
      Vec sums[kSteps][N];
      multiply<N>(queries, keys_ + j * head_dim_, head_dim_, 1, p_.head_dim, sums);
      float* scores = scores_ + j * kBlockRows;
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n)
          store(scores + s * kBlockRows + n * kLanes, sums[s][n]);
    }
  }

  template <int N>
  __attribute__((noinline)) void add_values(float* weighted, KeySpan keys, const Vec* decay) {
    const float* weights = scores_ + keys.first * kBlockRows;
    const float* values = values_ + keys.first * value_stride_;
    for (int64_t d = 0; d < p_.value_dim; d += kSteps) {
      prefetch_ahead();
      Vec sums[kSteps][N];
      multiply<N>(weights, values + d, 1, value_stride_, keys.stop - keys.first, sums);
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n) {
          float* sum = weighted + (d + s) * kBlockRows + n * kLanes;
          store(sum, fma(load(sum), decay[n], sums[s][n]));
        }
    }
  }

  // Turns scores into weights. `decay` is what earlier sums must be multiplied by.
  template <int N>
  void exponentiate(int block, KeySpan keys, Vec* decay) {
    float *peaks = peaks_ + block * kBlockRows, *totals = totals_ + block * kBlockRows;
    float *first = scores_ + keys.first * kBlockRows, *stop = scores_ + keys.stop * kBlockRows;
    Vec peak[N], total[N] = {};
    UNROLLED_FOR (int n = 0; n < N; ++n) peak[n] = load(peaks + n * kLanes);
    for (const float* scores = first; scores < stop; scores += kBlockRows)
      UNROLLED_FOR (int n = 0; n < N; ++n) peak[n] = max(peak[n], load(scores + n * kLanes));
    for (float* scores = first; scores < stop; scores += kBlockRows)
      UNROLLED_FOR (int n = 0; n < N; ++n) {
        const Vec weight = exp(load(scores + n * kLanes) - peak[n]);
        store(scores + n * kLanes, weight);
        total[n] += weight;
      }
    UNROLLED_FOR (int n = 0; n < N; ++n) {
      decay[n] = exp(load(peaks + n * kLanes) - peak[n]);
      store(peaks + n * kLanes, peak[n]);
      store(totals + n * kLanes, fma(load(totals + n * kLanes), decay[n], total[n]));
    }
  }

  // Replaces each vector of scores with f(scores, key, first lane).
  template <class F>
  ANYATTN_INLINE void map_scores(int vectors, KeySpan keys, F f) {
    float* const scores = scores_;
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes)
      for (int j = keys.first; j < keys.stop; ++j)
        store(scores + j * kBlockRows + lane, f(load(scores + j * kBlockRows + lane), j, lane));
  }

  void cap_scores(int vectors, KeySpan keys) {
    map_scores(vectors, keys, [cap = p_.softcap](Vec s, int, int) { return soft_capped(s, cap); });
  }

  void add_alibi(int vectors, int block, const Tile& tile, KeySpan keys) {
    float slopes[kBlockRows] = {}, positions[kBlockRows] = {};
    Row row(p_, task_, block * kBlockRows);
    for (int lane = 0; lane < rows_of(block); ++lane, ++row) {
      slopes[lane] = -row.slope();
      positions[lane] = static_cast<float>(row.position - tile.position(0));
    }
    map_scores(vectors, keys, [&](Vec s, int j, int lane) {
      return fma(load(slopes + lane), abs(load(positions + lane) - key_offsets_[j]), s);
    });
  }

  // Rows that see no key have stale entries in `bias_`, but all their scores are then hidden.
  void add_bias(int vectors, KeySpan keys) {
    float by_key[kTileKeys * kBlockRows];
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes)
      for (int j = keys.first / kLanes * kLanes; j < keys.stop; j += kLanes)
        transpose(bias_ + lane * kTileKeys + j, kTileKeys, by_key + j * kBlockRows + lane,
                  kBlockRows);
    map_scores(vectors, keys,
               [&](Vec s, int j, int lane) { return s + load(by_key + j * kBlockRows + lane); });
  }

  void hide_scores(int vectors, KeySpan keys) {
    map_scores(vectors, keys, [&](Vec s, int j, int lane) {
      return (load<Bits>(seen_[j / 32] + lane) & 1u << j % 32) != 0 ? s : splat(-INFINITY);
    });
  }

  // Fetches a few more keys and values of the next tile into L2. Spread between register tiles,
  // the requests seldom fill the memory queue and stall the core.
  ANYATTN_INLINE void prefetch_ahead() {
    const int size = item_size(p_.k.dtype);
    const int stop = std::min(ahead_.count, prefetched_ + prefetch_step_);
    for (; prefetched_ < stop; ++prefetched_) {
      const char* k = ahead_.k + prefetched_ * p_.k.strides[2];
      const char* v = ahead_.v + prefetched_ * p_.v.strides[2];
      if (p_.k.strides[3] == size)
        for (int64_t i = 0; i < p_.head_dim * size; i += 64) __builtin_prefetch(k + i, 0, 2);
      if (p_.v.strides[3] == size)
        for (int64_t i = 0; i < p_.value_dim * size; i += 64) __builtin_prefetch(v + i, 0, 2);
    }
  }

  const Problem& p_;
  const Task& task_;
  const int blocks_;
  const int64_t head_dim_, value_dim_, value_stride_;  // padded
  const int prefetch_step_;
  float *const queries_, *const weighted_, *const peaks_, *const totals_;
  float *const keys_, *const values_;  // the tile, [key][dim]
  float* const scores_;
  float* const staging_;               // kLanes rows, on their way into or out of the lanes
  float* const bias_;                  // [row][key]
  uint32_t seen_[2][kBlockRows] = {};  // the low and high halves of each row's visible keys
  uint64_t seen_by_all_ = 0;
  float key_offsets_[kTileKeys];  // for ALiBi
  Tile ahead_{};
  int prefetched_ = 0;
};
