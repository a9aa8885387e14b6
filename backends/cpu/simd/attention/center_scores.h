// What the keys' centers add to the decode kernel's scores, which it takes from codes. These
// products are always in float32, since a center can be hundreds of times the rest of a key.
class CenterScores {
 public:
  CenterScores(const Problem& p, const Task& task, Scratch& scratch)
      : p_(p),
        task_(task),
        dim_(p.key_centers ? round_up(p.head_dim, kLanes) : 0),
        queries_(scratch.take(task.heads * task.rows * dim_)),
        center_(scratch.take(dim_)),
        scores_(scratch.take(p.key_centers ? task.rows * kTileKeys : 0)) {}

  // `head` counts within the task, and `row` is its first.
  void start_head(int head, Row row) {
    for (int r = 0; r < task_.rows; ++r, ++row) read_query(row, p_.q, query(head, r));
    std::fill_n(scores_, task_.rows * kTileKeys, 0.f);
  }

  // Finds what each of a head's rows gains for each key of a tile.
  void find(int head, const Tile& tile) {
    for_each_center(p_, task_.sequence, tile, [&](int64_t center, int first, int stop) {
      const bool is_whole = stop - first == kTileKeys;
      if (is_whole && head == whole_head_ && center == whole_center_) return;
      whole_head_ = is_whole ? head : -1, whole_center_ = center;
      read_center(p_, task_.kv_head + head, center, center_);
      for (int r = 0; r < task_.rows; ++r) {
        Vec sum = {};
        for (int64_t d = 0; d < dim_; d += kLanes)
          sum = fma(load(query(head, r) + d), load(center_ + d), sum);
        std::fill_n(scores_ + r * kTileKeys + first, stop - first, sum_of_lanes(sum));
      }
    });
  }

  // Of kLanes keys, from the last `find`.
  ANYATTN_INLINE Vec of(int row, int key) const { return load(scores_ + row * kTileKeys + key); }

 private:
  float* query(int head, int row) const { return queries_ + (head * task_.rows + row) * dim_; }

  const Problem& p_;
  const Task& task_;
  const int64_t dim_;  // padded
  float *const queries_, *const center_, *const scores_;
  // Most runs are long, so `scores_` often holds the next tile's already: all from this center.
  int whole_head_ = -1;
  int64_t whole_center_ = 0;
};
