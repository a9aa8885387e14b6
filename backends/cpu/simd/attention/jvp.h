// Attention and its tangent in one pass. With t the tangent of a score, and E the mean under a
// row's weights, d_out = E[t v + dv] - E[t] out. Dropout applies to the first of those means only.
class Jvp : RowBlocks {
 public:
  Jvp(const Problem& p, const Task& task, Scratch& scratch)
      : RowBlocks(p, task, scratch),
        d_queries_(scratch.take(lane_floats(head_dim_))),
        weighted_(scratch.take(lane_floats(value_dim_))),
        moved_(scratch.take(lane_floats(value_dim_))),
        shifts_(scratch.take(lane_floats(1))),
        d_keys_(scratch.take(kTileKeys * head_dim_)),
        d_values_(scratch.take(kTileKeys * products_.value_stride)),
        tangents_(scratch.take(kScoreFloats)),
        from_keys_(scratch.take(kScoreFloats)),
        cap_slopes_(scratch.take(kScoreFloats)) {}

  void run(StopCheck& stop_check) {
    start_softmax();
    rows_to_lanes(d_queries_, head_dim_,
                  [&](int, const Row& row, float* to) { read_query(row, p_.dq, to); });
    std::fill_n(weighted_, lane_floats(value_dim_), 0.f);
    std::fill_n(moved_, lane_floats(value_dim_), 0.f);
    std::fill_n(shifts_, lane_floats(1), 0.f);
    const auto pack_tangents = [&](const Tile& tile) {
      pack_tangent(p_.dk, tile, p_.head_dim, d_keys_, head_dim_);
      pack_tangent(p_.dv, tile, p_.value_dim, d_values_, products_.value_stride);
    };
    const auto step = [&](auto n, int block, const Tile& tile, KeySpan keys) {
      attend_tile<n.value>(block, tile, keys);
    };
    for_each_tile(stop_check, pack_tangents, step, nothing);
    finish_rows();
  }

 private:
  void pack_tangent(const View& view, const Tile& tile, int64_t dim, float* to, int64_t stride) {
    int64_t offsets[kTileKeys];
    for (int j = 0; j < tile.count; ++j) offsets[j] = tile.slot_of(j) * view.strides[2];
    pack_tile(view, {view.at(task_.sequence, task_.kv_head, 0), offsets}, tile.count, dim, to,
              stride);
  }

  template <int N>
  void attend_tile(int block, const Tile& tile, KeySpan keys) {
    Vec decay[N];
    score<N>(block, tile, keys, cap_slopes_);
    exponentiate<N>(block, keys, decay);
    products_.dot_keys<N>(block_of(d_queries_, block, head_dim_), keys, tangents_);
    products_.dot<N>(block_of(queries_, block, head_dim_), d_keys_, head_dim_, p_.head_dim, keys,
                     from_keys_);
    map_tile(tangents_, N, keys, [&, capped = p_.softcap != 0](Vec t, int j, int lane) {
      const int at = j * kBlockRows + lane;
      t += load(from_keys_ + at);
      return capped ? t * load(cap_slopes_ + at) : t;
    });
    if (p_.mods && mods_.changes_scores()) push_through_mods(N, block, keys);
    map_tile(tangents_, N, keys,
             [&](Vec t, int j, int lane) { return t * load(scores_ + j * kBlockRows + lane); });
    hide(tangents_, N, keys, 0);
    for (int n = 0; n < N; ++n) {
      Vec sum = {};
      for (int j = keys.first; j < keys.stop; ++j)
        sum += load(tangents_ + j * kBlockRows + n * kLanes);
      float* shifts = shifts_ + block * kBlockRows + n * kLanes;
      store(shifts, fma(load(shifts), decay[n], sum));
    }
    if (p_.dropout) drop(scores_, N, block, keys), drop(tangents_, N, block, keys);
    float* const moved = block_of(moved_, block, value_dim_);
    products_.add_values<N>(block_of(weighted_, block, value_dim_), decay, scores_, seen_);
    products_.add_values<N>(moved, decay, tangents_, seen_);
    products_.add_weighted<N>(moved, no_decay_, scores_, d_values_, products_.value_stride,
                              p_.value_dim, seen_);
  }

  // `from_keys_` is free by now, and takes what the tangents of the mods' floats add.
  __attribute__((noinline)) void push_through_mods(int vectors, int block, KeySpan keys) {
    std::fill_n(from_keys_, kScoreFloats, 0.f);
    const auto add = [&](int lane, ModLine places, ModLine factors) {
      for (int j = keys.first; p_.mods.tangents && j < keys.stop; ++j) {
        float* const at = from_keys_ + j * kBlockRows + lane;
        const Vec moves = (Vec)gathered(p_.mods.tangents, p_.mods.float_count, places.at(j));
        store(at, fma(moves, factors.at<Vec>(j), load(at)));
      }
    };
    for_mod_slopes(vectors, block, keys, add, [&](int lane, ModLine slopes) {
      for (int j = keys.first; j < keys.stop; ++j) {
        const int at = j * kBlockRows + lane;
        store(tangents_ + at, fma(load(tangents_ + at), slopes.at<Vec>(j), load(from_keys_ + at)));
      }
    });
  }

  void finish_rows() {
    const auto sum_of = [&](int i, const Row& row) {
      return with_sink(row, row_maxes_[i], row_sums_[i]);
    };
    lanes_to_rows(weighted_, value_dim_, [&](int i, const Row& row, const float* from) {
      const RowSum sum = sum_of(i, row);
      write_mean(row, p_.out, from, sum);
      shifts_[i] *= sum.decay / sum.row_sum;
    });
    for (int i = 0; i < task_.rows; i += kLanes) {
      const Vec shift = load(shifts_ + i);
      const int64_t first = i / kBlockRows * value_dim_ * kBlockRows + i % kBlockRows;
      for (int64_t at = first; at < first + value_dim_ * kBlockRows; at += kBlockRows)
        store(moved_ + at, fma(load(weighted_ + at), -shift, load(moved_ + at)));
    }
    lanes_to_rows(moved_, value_dim_, [&](int i, const Row& row, const float* from) {
      write_mean(row, p_.d_out, from, sum_of(i, row));
    });
  }

  float *const d_queries_, *const weighted_;
  float *const moved_, *const shifts_;  // the sums for E[t v + dv] and E[t]
  float *const d_keys_, *const d_values_;
  float *const tangents_, *const from_keys_, *const cap_slopes_;
};
