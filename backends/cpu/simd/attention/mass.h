// How much weight each key gets. A first visit to the keys finds each row's maximum and sum, and a
// second adds up the weights.
//
// A head's tasks add to each tile of its mass in turn, so the result doesn't depend on the threads'
// timing.
class Mass : RowBlocks {
 public:
  Mass(const Problem& p, const Task& task, Scratch& scratch)
      : RowBlocks(p, task, scratch), by_lane_(scratch.take(kTileKeys * kLanes)) {}

  void run(StopCheck& stop_check) {
    start_softmax();
    sum_rows(stop_check);
    Row row(p_, task_, 0);
    for (int i = 0; i < task_.rows; ++i, ++row) {
      const RowSum sum = with_sink(row, row_maxes_[i], row_sums_[i]);
      row_maxes_[i] = sum.row_max, row_sums_[i] = sum.row_sum;
    }
    const auto start = [&](const Tile& tile) {
      task_.turn.pass(tile.key(0));
      std::fill_n(by_lane_, kTileKeys * kLanes, 0.f);
    };
    const auto step = [&](auto n, int block, const Tile& tile, KeySpan keys) {
      score<n.value>(block, tile, keys);
      add_weights(n.value, block, keys);
    };
    for_each_tile(stop_check, start, step,
                  [&](const Tile& tile) { finish_tile(tile, stop_check); });
  }

 private:
  // A hidden key gets nothing, even from a row whose sum is NaN or 0.
  void add_weights(int vectors, int block, KeySpan keys) {
    for (int lane = 0; lane < vectors * kLanes; lane += kLanes) {
      const int first = block * kBlockRows + lane;
      const Vec row_max = load(row_maxes_ + first), factor = 1.f / load(row_sums_ + first);
      const Ints is_row = lane_numbers() < task_.rows - first;
      for (int j = keys.first; j < keys.stop; ++j) {
        const Vec score = load(scores_ + j * kBlockRows + lane);
        const Ints weight = (Ints)(exp(score - row_max) * factor) & is_row & (score != -INFINITY);
        store(by_lane_ + j * kLanes, load(by_lane_ + j * kLanes) + (Vec)weight);
      }
    }
  }

  void finish_tile(const Tile& tile, StopCheck& stop_check) {
    float sums[kTileKeys];
    const auto lanes = [&](int j) { return load(by_lane_ + j * kLanes); };
    for (int j = 0; j < tile.count; j += 4)
      store_sums(sums + j, lanes(j), lanes(j + 1), lanes(j + 2), lanes(j + 3));
    if (!task_.turn.wait_for(tile.stop_key(), stop_check)) return;
    const int64_t start = p_.sequences[task_.sequence].key_start;
    for (int j = 0, run = tile.listed ? 1 : tile.count; j < tile.count; j += run)
      add_floats(p_.mass.at(task_.sequence, task_.kv_head, start + tile.key(j)), sums + j, run);
    task_.turn.pass(tile.stop_key());
  }

  float* const by_lane_;  // the tile's mass, [key][lane]
};
