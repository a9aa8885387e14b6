// Flash attention for many rows.
class Prefill : RowBlocks {
 public:
  Prefill(const Problem& p, const Task& task, Scratch& scratch)
      : RowBlocks(p, task, scratch), weighted_(scratch.take(lane_floats(value_dim_))) {}

  void run(StopCheck& stop_check) {
    start_softmax();
    std::fill_n(weighted_, lane_floats(value_dim_), 0.f);
    const auto step = [&](auto n, int block, const Tile& tile, KeySpan keys) {
      Vec decay[n.value];
      score<n.value>(block, tile, keys);
      exponentiate<n.value>(block, keys, decay);
      if (p_.dropout) drop(scores_, n.value, block, keys);
      products_.add_values<n.value>(block_of(weighted_, block, value_dim_), decay, scores_, seen_);
    };
    for_each_tile(stop_check, nothing, step, nothing);
    lanes_to_rows(weighted_, value_dim_, [&](int i, const Row& row, const float* weighted) {
      if (!task_.partial) return write_result(row, row_maxes_[i], row_sums_[i], weighted);
      keep_part(task_.partial + i * partial_floats(p_.value_dim), row_maxes_[i], row_sums_[i],
                weighted, p_.value_dim);
    });
  }

 private:
  float* const weighted_;
};
