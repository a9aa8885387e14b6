// Attention's backward pass, with the weights recomputed from each row's lse.
//
// A task owns its rows' dq. It shares dk, dv and the bias's gradient with other tasks, and adds to
// each tile of them in turn, so the result doesn't depend on the threads' timing.
class Vjp : RowBlocks {
 public:
  Vjp(const Problem& p, const Task& task, Scratch& scratch)
      : RowBlocks(p, task, scratch),
        key_stride_(head_dim_ | 16),
        d_outs_(scratch.take(lane_floats(value_dim_))),
        d_queries_(scratch.take(lane_floats(head_dim_))),
        expected_(scratch.take(lane_floats(1))),
        query_rows_(scratch.take(lane_floats(head_dim_))),
        d_out_rows_(scratch.take(lane_floats(value_dim_))),
        finite_keys_(scratch.take(kTileKeys * key_stride_)),
        d_keys_(scratch.take(kTileKeys * head_dim_)),
        d_values_(scratch.take(kTileKeys * value_dim_)),
        d_scores_(scratch.take(kScoreFloats)),
        cap_slopes_(scratch.take(kScoreFloats)) {}

  void run(StopCheck& stop_check) {
    start_softmax();
    if (has_coarse_lse()) sum_rows(stop_check);
    rows_to_lanes(d_outs_, value_dim_,
                  [&](int i, const Row& row, float* to) { start_row(i, row, to); });
    lanes_to_terms(d_outs_, value_dim_, p_.value_dim);
    Terms::across(query_rows_, 0, task_.rows, head_dim_, head_dim_, query_rows_);
    Terms::across(d_out_rows_, 0, task_.rows, value_dim_, value_dim_, d_out_rows_);
    std::fill_n(d_queries_, lane_floats(head_dim_), 0.f);
    const auto step = [&](auto n, int block, const Tile& tile, KeySpan keys) {
      differentiate_tile<n.value>(block, tile, keys, stop_check);
    };
    for_each_tile(
        stop_check, [&](const Tile& tile) { start_tile(tile); }, step,
        [&](const Tile& tile) { finish_tile(tile, stop_check); });
    lanes_to_rows(d_queries_, head_dim_, [&](int, const Row& row, const float* from) {
      write_row(row, p_.dq, p_.head_dim, from, p_.scale);
    });
  }

 private:
  // The register tile for dk and dv, whose vectors lie along the head's dimension.
  static constexpr int kWideVectors = kRegisters / 8;
  static constexpr int kWideSteps = 6;

  float lse_of(const Row& row) const { return load<float>(row.in(p_.lse)); }
  static bool is_coarse(float lse) { return std::isfinite(lse) && std::abs(lse) >= kCoarseLse; }

  bool has_coarse_lse() const {
    Row row(p_, task_, 0);
    for (int i = 0; i < task_.rows; ++i, ++row)
      if (is_coarse(lse_of(row))) return true;
    return false;
  }

  // Leaves in `row_maxes_` what to subtract from the row's scores. Its d_out takes on the rest of
  // the normalisation, since every gradient is linear in it.
  void start_row(int i, const Row& row, float* d_out) {
    const float lse = lse_of(row);
    float* query = query_rows_ + i * head_dim_;
    if (lse == -INFINITY) {
      row_maxes_[i] = INFINITY, expected_[i] = 0;
      std::fill_n(query, head_dim_, 0.f);
      std::fill_n(d_out, value_dim_, 0.f);
    } else {
      const RowSum sum =
          is_coarse(lse) ? with_sink(row, row_maxes_[i], row_sums_[i]) : RowSum{lse, 1, 1};
      float* out = d_out_rows_ + i * value_dim_;  // Borrowed.
      products_.query_of(row, query);
      read_row(p_.out, row.in(p_.out), p_.value_dim, out);
      read_row(p_.d_out, row.in(p_.d_out), p_.value_dim, d_out);
      Vec dot = {};
      for (int64_t d = 0; d < p_.value_dim; d += kLanes) {
        store(d_out + d, load(d_out + d) * (1 / sum.row_sum));
        dot = fma(load(d_out + d), load(out + d), dot);
      }
      row_maxes_[i] = sum.row_max, expected_[i] = sum_of_lanes(dot);
      if (p_.d_lse) expected_[i] -= load<float>(row.in(p_.d_lse)) / sum.row_sum;
      if (!std::isfinite(lse) || !std::isfinite(expected_[i]) || !are_finite(query, p_.head_dim))
        has_finite_rows_ = false;
      if (!p_.sinks.empty()) {
        const float d_sink = -std::exp(p_.sinks[row.head] - sum.row_max) * expected_[i];
        std::memcpy(row.in(p_.d_sinks), &d_sink, sizeof d_sink);
      }
    }
    std::copy_n(d_out, value_dim_, d_out_rows_ + i * value_dim_);
  }

  // A visible NaN in K reaches dq through the scores, and a hidden one must not reach it at all.
  void start_tile(const Tile& tile) {
    task_.turn.pass(tile.key(0));
    Terms::pack_across(p_.k, tile.keys(p_, task_.kv_head), tile.count, p_.head_dim, finite_keys_,
                       key_stride_);
    for (float* k = finite_keys_;
         k < finite_keys_ + ceil_div(tile.count, Terms::kPerLane) * key_stride_; k += key_stride_)
      for (int64_t d = 0; d < p_.head_dim; d += kLanes) store(k + d, Terms::finite(load(k + d)));
    if (Terms::kPerLane > 1)  // Here V is an operand along the keys' rows.
      Terms::pack_along(p_.v, tile.values(p_, task_.kv_head), tile.count, p_.value_dim,
                        products_.packed_values, products_.value_stride);
    std::fill_n(d_keys_, tile.count * head_dim_, 0.f);
    std::fill_n(d_values_, tile.count * value_dim_, 0.f);
    if (tile.listed) return;
    wanted_[0] = sums_at(p_.dk, tile.slot), wanted_[1] = sums_at(p_.dv, tile.slot);
    wanted_bytes_[0] = tile.count * p_.head_dim * 4,
    wanted_bytes_[1] = tile.count * p_.value_dim * 4;
  }

  template <int N>
  void differentiate_tile(int block, const Tile& tile, KeySpan keys, StopCheck& stop_check) {
    score<N>(block, tile, keys, cap_slopes_);
    products_.dot<N>(block_of(d_outs_, block, value_dim_), products_.packed_values,
                     products_.value_stride, p_.value_dim, keys, d_scores_);
    if (p_.dropout)
      weigh(N, block, keys, dropout_of(block));
    else
      weigh(N, block, keys, [](int, int) { return 1.f; });
    if (p_.mods && mods_.changes_scores()) pull_through_mods(N, block, keys);
    if (p_.d_bias) add_to_bias(N, block, tile, keys, stop_check);
    if (p_.softcap)
      map_tile(d_scores_, N, keys, [&](Vec x, int j, int lane) {
        return x * load(cap_slopes_ + j * kBlockRows + lane);
      });
    hide(d_scores_, N, keys, 0);
    products_.add_weighted<N>(block_of(d_queries_, block, head_dim_), no_decay_, d_scores_,
                              finite_keys_, key_stride_, p_.head_dim, seen_);
    add_to_keys(d_keys_, d_scores_, query_rows_, head_dim_, block, keys, products_.query_scale());
    add_to_keys(d_values_, scores_, d_out_rows_, value_dim_, block, keys, 1);
  }

  // Turns scores into the weights that stay, and those weights' gradients into the scores'.
  template <class Factors>
  ANYATTN_INLINE void weigh(int vectors, int block, KeySpan keys, Factors factors) {
    float *const weights = scores_, *const d_scores = d_scores_;
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes) {
      const int first = block * kBlockRows + lane;
      const Vec row_max = load(row_maxes_ + first), expected = load(expected_ + first);
      for (int j = keys.first; j < keys.stop; ++j) {
        const int at = j * kBlockRows + lane;
        const Vec weight = exp(load(weights + at) - row_max);
        const auto factor = factors(j, lane);
        store(weights + at, weight * factor);
        store(d_scores + at, weight * (load(d_scores + at) * factor - expected));
      }
    }
  }

  __attribute__((noinline)) void pull_through_mods(int vectors, int block, KeySpan keys) {
    const auto add = [&](int lane, ModLine places, ModLine factors) {
      if (task_.mod_sums) add_to_mod_sums(block, lane, keys, places, factors);
    };
    for_mod_slopes(vectors, block, keys, add, [&](int lane, ModLine slopes) {
      for (int j = keys.first; j < keys.stop; ++j) {
        float* const at = d_scores_ + j * kBlockRows + lane;
        store(at, load(at) * slopes.at<Vec>(j));
      }
    });
  }

  // Neighbouring keys often load the same places, so their terms are summed in a register first.
  void add_to_mod_sums(int block, int lane, KeySpan keys, ModLine places, ModLine factors) {
    const Bits is_row = (Bits)(lane_numbers() < rows_of(block) - lane);
    for (int j = keys.first; j < keys.stop;) {
      const Ints own = places.at(j);
      Vec sums = {};
      do {
        const Vec terms = load(d_scores_ + j * kBlockRows + lane) * factors.at<Vec>(j);
        sums += (Vec)((Bits)terms & is_row & seen_.rows_that_see(j, lane));
      } while (++j < keys.stop && !any_lane(places.at(j) ^ own));
      if (!any_lane(own ^ own[0])) {
        task_.mod_sums->add(own[0], sum_of_lanes(sums));
        continue;
      }
      for (int n = 0; n < kLanes; ++n) task_.mod_sums->add(own[n], sums[n]);
    }
  }

  void add_to_bias(int vectors, int block, const Tile& tile, KeySpan keys, StopCheck& stop_check) {
    hide(d_scores_, vectors, keys, 0);
    float by_row[kScoreFloats];
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes)
      for (int j = keys.first / kLanes * kLanes; j < keys.stop; j += kLanes)
        transpose(d_scores_ + j * kBlockRows + lane, kBlockRows, by_row + lane * kTileKeys + j,
                  kTileKeys);
    const bool is_by_key = p_.d_bias.strides[3] != 0;  // or else all of a row's keys share an entry
    if (!task_.turn.wait_for(is_by_key ? tile.stop() : Turn::kDone, stop_check)) return;
    Row row(p_, task_, block * kBlockRows);
    for (int lane = 0, rows = rows_of(block); lane < rows; ++lane, ++row) {
      float* from = by_row + lane * kTileKeys + keys.first;
      int count = keys.stop - keys.first;
      for (; !is_by_key && count > 1; --count) from[0] += from[count - 1];
      add_floats(row.in(p_.d_bias, tile.first + keys.first), from, count);
    }
  }

  // to[j] += scale * the sum over the block's rows r of weights[j][r] * rows[r], for an operand
  // across the task's rows. Both have `dim` columns.
  void add_to_keys(float* to, const float* weights, const float* rows, int64_t dim, int block,
                   KeySpan keys, float scale) {
    const int depth = static_cast<int>(ceil_div(rows_of(block), Terms::kPerLane));
    weights = products_.weights_along(weights, keys, rows_of(block));
    rows += block * kBlockRows / Terms::kPerLane * dim;
    if (!has_finite_rows_ && seen_.hides_any(keys.first, keys.stop))
      return add_seen(to, weights, rows, dim, depth, keys, scale);
    for (int64_t done = 0, left = dim / kLanes; left;) {
      const int vectors = static_cast<int>(ceil_div(left, ceil_div(left, kWideVectors)));
      with_constant<kWideVectors>(vectors, [&](auto n) {
        add_columns<n.value>(to + done, weights, rows + done, dim, depth, keys, scale);
      });
      done += vectors * kLanes, left -= vectors;
    }
  }

  template <int N>
  __attribute__((noinline)) void add_columns(float* to, const float* weights, const float* rows,
                                             int64_t dim, int depth, KeySpan keys, float scale) {
    for (int j = keys.first; j < keys.stop; j += kWideSteps) {
      prefetch_sums();
      // The last register tile moves back to stay within the weights, and skips what was added.
      const int first = std::min(j, kTileKeys - kWideSteps);
      Vec sums[kWideSteps][N];
      multiply<Terms::multiply_add>(rows, dim, weights + first * kBlockRows, kBlockRows, 1, depth,
                                    sums);
      UNROLLED_FOR (int s = 0; s < kWideSteps; ++s)
        if (first + s >= j && first + s < keys.stop)
          UNROLLED_FOR (int n = 0; n < N; ++n) {
            float* sum = to + (first + s) * dim + n * kLanes;
            store(sum, Terms::kScalesQueries ? load(sum) + sums[s][n]
                                             : fma(sums[s][n], splat(scale), load(sum)));
          }
    }
  }

  // Likewise, with the same sums but for the terms of rows that don't see the key.
  __attribute__((noinline)) void add_seen(float* to, const float* weights, const float* rows,
                                          int64_t dim, int depth, KeySpan keys, float scale) const {
    for (int j = keys.first; j < keys.stop; ++j) {
      const auto sees = [&](int64_t r) { return Bits{} - (seen_.by_row[j / 32][r] >> j % 32 & 1); };
      for (int64_t d = 0; d < dim; d += kLanes) {
        Vec sums = {};
        for (int i = 0; i < depth; ++i) {
          const Bits kept = Terms::kept(i, sees);
          sums = Terms::multiply_add((Vec)((Bits)splat(weights[j * kBlockRows + i]) & kept),
                                     (Vec)(load<Bits>(rows + i * dim + d) & kept), sums);
        }
        store(to + j * dim + d, fma(sums, splat(scale), load(to + j * dim + d)));
      }
    }
  }

  // Fetches a little more of what `finish_tile` will add to.
  ANYATTN_INLINE void prefetch_sums() {
    for (int side = 0; side < 2; ++side)
      for (int line = 0; line < 8 && wanted_bytes_[side] > 0; ++line) {
        __builtin_prefetch(wanted_[side], 1, 2);
        wanted_[side] += 64, wanted_bytes_[side] -= 64;
      }
  }

  char* sums_at(const View& view, int64_t slot) const {
    const int64_t head = p_.line_of(task_.sequence) * p_.kv_heads + task_.kv_head;
    return view.at(0, head - p_.first_head, slot);
  }

  void finish_tile(const Tile& tile, StopCheck& stop_check) {
    if (!task_.turn.wait_for(tile.stop_key(), stop_check)) return;
    for (int j = 0; j < tile.count; ++j)
      add_floats(sums_at(p_.dk, tile.slot_of(j)), d_keys_ + j * head_dim_, p_.head_dim);
    for (int j = 0; j < tile.count; ++j)
      add_floats(sums_at(p_.dv, tile.slot_of(j)), d_values_ + j * value_dim_, p_.value_dim);
    task_.turn.pass(tile.stop_key());
  }

  const int64_t key_stride_;
  float *const d_outs_, *const d_queries_;
  float* const expected_;                        // each row's out . d_out - d_lse
  float *const query_rows_, *const d_out_rows_;  // [row][dim], then operands across the rows
  float *const finite_keys_, *const d_keys_, *const d_values_;
  float *const d_scores_, *const cap_slopes_;
  // Whether no row has an infinity or a NaN, which a hidden key's weight of 0 wouldn't stop.
  bool has_finite_rows_ = true;
  const char* wanted_[2] = {};
  int64_t wanted_bytes_[2] = {};
};
