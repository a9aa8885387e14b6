// What the kernels for many rows share. Rows lie along the vector lanes, so a softmax needs no
// horizontal sums, and matmuls multiply whole vectors by single entries of K or V.
//
// A task's rows are cut into blocks. Each tile of K and V is converted once, then serves every
// block from cache. A block's queries, scores and sums are all stored as [n][kBlockRows].
class RowBlocks {
 public:
  // The register tile is kVectors by kSteps sums, beside kVectors operands and one scalar.
  static constexpr int kVectors = 3;
  static constexpr int kSteps = kRegisters / 4;
  static constexpr int kBlockRows = kVectors * kLanes;

 protected:
  static constexpr int kPadding = std::max(kLanes, kSteps);
  static constexpr int kScoreFloats = kTileKeys * kBlockRows;

  RowBlocks(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        blocks_(static_cast<int>(ceil_div(task.rows, kBlockRows))),
        head_dim_(round_up(p.head_dim, kPadding)),
        value_dim_(round_up(p.value_dim, kPadding)),
        // Not a power of two, or a column of V would fall into a few cache sets.
        value_stride_(value_dim_ | 16),
        prefetch_step_(
            static_cast<int>(ceil_div(kTileKeys * kSteps, blocks_ * (kTileKeys + value_dim_)))),
        queries_(scratch.take(lane_floats(head_dim_))),
        row_maxes_(scratch.take(lane_floats(1))),
        row_sums_(scratch.take(lane_floats(1))),
        keys_(scratch.take(kTileKeys * head_dim_)),
        values_(scratch.take(kTileKeys * value_stride_)),
        scores_(scratch.take(kScoreFloats)),
        staging_(scratch.take(kLanes * std::max(head_dim_, value_dim_))),
        bias_(scratch.take(p.bias ? kScoreFloats : 0)) {}

  int rows_of(int block) const { return std::min(kBlockRows, task_.rows - block * kBlockRows); }

  // Storage of [block][dim][kBlockRows]: its size, and where a block starts.
  int64_t lane_floats(int64_t dim) const { return blocks_ * dim * kBlockRows; }
  static float* block_of(float* storage, int block, int64_t dim) {
    return storage + block * dim * kBlockRows;
  }

  // Fills storage of `dim`, which is padded, with what read(index, row, to) gives for each row.
  template <class Read>
  void rows_to_lanes(float* storage, int64_t dim, Read read) {
    Row row(p_, task_, 0);
    for (int first = 0; first < task_.rows; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane, ++row) {
        if (first + lane < task_.rows)
          read(first + lane, row, staging_ + lane * dim);
        else
          std::memset(staging_ + lane * dim, 0, dim * sizeof(float));
      }
      float* lanes = block_of(storage, first / kBlockRows, dim) + first % kBlockRows;
      for (int64_t d = 0; d < dim; d += kLanes)
        transpose(staging_ + d, dim, lanes + d * kBlockRows, kBlockRows);
    }
  }

  // Calls write(index, row, from) for each row of the storage.
  template <class Write>
  void lanes_to_rows(float* storage, int64_t dim, Write write) {
    Row row(p_, task_, 0);
    for (int first = 0; first < task_.rows; first += kLanes) {
      const float* lanes = block_of(storage, first / kBlockRows, dim) + first % kBlockRows;
      for (int64_t d = 0; d < dim; d += kLanes)
        transpose(lanes + d * kBlockRows, kBlockRows, staging_ + d, dim);
      for (int i = first; i < std::min(first + kLanes, task_.rows); ++i, ++row)
        write(i, row, staging_ + (i - first) * dim);
    }
  }

  void start_softmax() {
    rows_to_lanes(queries_, head_dim_,
                  [&](int, const Row& row, float* to) { read_query(row, p_.q, to); });
    std::fill_n(row_maxes_, lane_floats(1), kLowestMax);
    std::fill_n(row_sums_, lane_floats(1), 0.f);
  }

  // For each tile that any row sees: start(tile); then step(n, block, tile, keys) for each block
  // that sees it, with n its number of vectors, as a constant; then finish(tile).
  template <class Start, class Step, class Finish>
  ANYATTN_INLINE void for_each_tile(StopCheck& stop_check, Start start, Step step, Finish finish) {
    Tile tile = tile_at(p_, task_, task_.first_key);
    while (tile.count && !stop_check.stopped()) {
      ahead_ = tile_at(p_, task_, tile.stop());
      prefetched_ = 0;
      bool packed = false;
      for (int block = 0; block < blocks_; ++block) {
        const uint64_t visible = find_visible(block, tile);
        if (!visible) continue;
        if (!packed) pack(tile), start(tile);
        packed = true;
        with_constant<kVectors>(static_cast<int>(ceil_div(rows_of(block), kLanes)),
                                [&](auto n) { step(n, block, tile, KeySpan(visible)); });
      }
      if (packed) finish(tile);
      tile = ahead_;
    }
  }
  static void nothing(const Tile&) {}

  // Leaves a block's scores in `scores_`, with -inf for hidden keys. Under a softcap, `cap_slopes`
  // gets its derivative unless it is null.
  template <int N>
  void score(int block, const Tile& tile, KeySpan keys, float* cap_slopes = nullptr) {
    dot_keys<N>(block_of(queries_, block, head_dim_), keys_, head_dim_, p_.head_dim, keys, scores_);
    if (p_.softcap) cap_scores(N, keys, cap_slopes);
    if (!p_.slopes.empty()) add_alibi(N, block, tile, keys);
    if (p_.bias) add_bias(N, keys);
    hide(scores_, N, keys, -INFINITY);
  }

  // Puts `value` wherever a row doesn't see a key.
  void hide(float* tile, int vectors, KeySpan keys, float value) {
    if (!(bit_range(keys.first, keys.stop, kTileKeys) & ~seen_by_all_)) return;
    map_tile(tile, vectors, keys, [&](Vec x, int j, int lane) {
      return (load<Bits>(seen_[j / 32] + lane) & 1u << j % 32) != 0 ? x : splat(value);
    });
  }

  // Replaces each vector of a tile with f(vector, key, first lane).
  template <class F>
  static ANYATTN_INLINE void map_tile(float* tile, int vectors, KeySpan keys, F f) {
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes)
      for (int j = keys.first; j < keys.stop; ++j)
        store(tile + j * kBlockRows + lane, f(load(tile + j * kBlockRows + lane), j, lane));
  }

  // to[j] = lanes . rows[j], for a block's lanes and a tile's rows. Whole register tiles may reach
  // past `keys`. Nothing reads what they leave there.
  template <int N>
  __attribute__((noinline)) void dot_keys(const float* lanes, const float* rows, int64_t stride,
                                          int64_t dim, KeySpan keys, float* to) {
    for (int j = keys.first / kSteps * kSteps; j < keys.stop; j += kSteps) {
      prefetch_ahead();
      Vec sums[kSteps][N];
      multiply(lanes, kBlockRows, rows + j * stride, stride, 1, dim, sums);
      UNROLLED_FOR (int s = 0; s < kSteps; ++s)
        UNROLLED_FOR (int n = 0; n < N; ++n)
          store(to + (j + s) * kBlockRows + n * kLanes, sums[s][n]);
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

  // One step of the online softmax: turns scores into weights. `decay` is what earlier sums must
  // be multiplied by.
  template <int N>
  void exponentiate(int block, KeySpan keys, Vec* decay) {
    float *row_maxes = row_maxes_ + block * kBlockRows, *row_sums = row_sums_ + block * kBlockRows;
    float *first = scores_ + keys.first * kBlockRows, *stop = scores_ + keys.stop * kBlockRows;
    Vec row_max[N], row_sum[N] = {};
    UNROLLED_FOR (int n = 0; n < N; ++n) row_max[n] = load(row_maxes + n * kLanes);
    for (const float* scores = first; scores < stop; scores += kBlockRows)
      UNROLLED_FOR (int n = 0; n < N; ++n) row_max[n] = max(row_max[n], load(scores + n * kLanes));
    for (float* scores = first; scores < stop; scores += kBlockRows)
      UNROLLED_FOR (int n = 0; n < N; ++n) {
        const Vec weight = exp(load(scores + n * kLanes) - row_max[n]);
        store(scores + n * kLanes, weight);
        row_sum[n] += weight;
      }
    UNROLLED_FOR (int n = 0; n < N; ++n) {
      decay[n] = exp(load(row_maxes + n * kLanes) - row_max[n]);
      store(row_maxes + n * kLanes, row_max[n]);
      store(row_sums + n * kLanes, fma(load(row_sums + n * kLanes), decay[n], row_sum[n]));
    }
  }

  const Problem& p_;
  const Task& task_;
  const int blocks_;
  const int64_t head_dim_, value_dim_, value_stride_;  // padded
  const int prefetch_step_;
  float *const queries_, *const row_maxes_, *const row_sums_;
  float *const keys_, *const values_;  // the tile, [key][dim]
  float* const scores_;
  const Vec no_decay_[kVectors] = {splat(1), splat(1), splat(1)};

 private:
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

  void cap_scores(int vectors, KeySpan keys, float* slopes) {
    const float cap = p_.softcap;
    map_tile(scores_, vectors, keys, [&](Vec s, int j, int lane) {
      const Vec ratio = tanh(s * (1 / cap));
      if (slopes) store(slopes + j * kBlockRows + lane, fma(ratio, -ratio, splat(1)));
      return ratio * cap;
    });
  }

  void add_alibi(int vectors, int block, const Tile& tile, KeySpan keys) {
    float slopes[kBlockRows] = {}, positions[kBlockRows] = {};
    Row row(p_, task_, block * kBlockRows);
    for (int lane = 0; lane < rows_of(block); ++lane, ++row) {
      slopes[lane] = -row.slope();
      positions[lane] = static_cast<float>(row.position - tile.position(0));
    }
    map_tile(scores_, vectors, keys, [&](Vec s, int j, int lane) {
      return fma(load(slopes + lane), abs(load(positions + lane) - key_offsets_[j]), s);
    });
  }

  // Rows that see no key have stale entries in `bias_`, but all their scores are then hidden.
  void add_bias(int vectors, KeySpan keys) {
    float by_key[kScoreFloats];
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes)
      for (int j = keys.first / kLanes * kLanes; j < keys.stop; j += kLanes)
        transpose(bias_ + lane * kTileKeys + j, kTileKeys, by_key + j * kBlockRows + lane,
                  kBlockRows);
    map_tile(scores_, vectors, keys,
             [&](Vec s, int j, int lane) { return s + load(by_key + j * kBlockRows + lane); });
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

  float* const staging_;               // kLanes rows, on their way into or out of the lanes
  float* const bias_;                  // [row][key]
  uint32_t seen_[2][kBlockRows] = {};  // the low and high halves of each row's visible keys
  uint64_t seen_by_all_ = 0;
  float key_offsets_[kTileKeys];  // for ALiBi
  Tile ahead_{};
  int prefetched_ = 0;
};
