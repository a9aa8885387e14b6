// Cuts a KV head's rows into chunks, each of which becomes a task for every head.
#pragma once

#include "sparsity.h"

namespace anyattn {

// Rows that run through `members` query heads of a group, from `lowest_member` on.
struct Chunk {
  uint32_t lowest_member, members;
  int64_t first_row, stop_row;

  int64_t rows() const { return stop_row - first_row; }
};

// The keys that the band and the key ranges leave in sight of the queries from `first` to `last`.
inline KeyRange visible_range(const Problem& p, int64_t index, int64_t first, int64_t last) {
  const Sequence& sequence = p.sequences[index];
  const auto key = [&, positions = p.positions_of(sequence)](int64_t position) {
    return positions ? count_before(positions, sequence.keys, position)
                     : std::clamp<int64_t>(position, 0, sequence.keys);
  };
  const KeyRange band = {key(sequence.offset + first - p.left),
                         key(sequence.offset + last + p.right + 1)};
  const KeyRange keys = band.within(JointRanges(p, index, first, last).any);
  return {std::min(keys.first, keys.stop), keys.stop};
}

// A chunk's task for one head, with all the keys in sight. They start where a tile does, so that a
// row meets the same tiles in whichever chunk it is.
inline Task task_of(const Problem& p, int64_t sequence, int64_t kv_head, Chunk chunk) {
  Task task{};
  task.sequence = sequence, task.kv_head = kv_head, task.heads = 1;
  task.lowest_member = chunk.lowest_member, task.members = chunk.members;
  task.first_query = chunk.first_row / chunk.members;
  task.first_member = chunk.first_row % chunk.members;
  task.rows = static_cast<int>(chunk.rows());
  const KeyRange keys = visible_range(p, sequence, task.first_query, task.last_query());
  task.first_key = keys.first, task.stop_key = keys.stop;
  if (!p.lists_keys && keys.first < keys.stop)
    task.first_key = std::max<int64_t>(p.sequences[sequence].tile_start(keys.first), 0);
  return task;
}

// Reading a key takes as long as multiplying it with about 8 rows.
inline double scores_worth(int64_t rows, int64_t keys) {
  return (rows + 8.0) * std::max<int64_t>(keys, 1);
}

// The chunks of a sequence that has key ranges or a block mask. A block of rows computes every key
// that any of them sees. So chunks end where the keys change, as between two documents.
class SparseChunks {
 public:
  SparseChunks() = default;
  SparseChunks(const Problem& p, int64_t sequence, int64_t block_rows, int64_t most_rows)
      : p_(&p), sequence_(sequence), block_rows_(block_rows) {
    const int64_t queries = p.sequences[sequence].queries;
    const bool is_by_member = p.block_mask.differs_by_head() && queries >= block_rows;
    const uint32_t members = is_by_member ? 1 : p.group;
    for (uint32_t member = 0; member < p.group; member += members)
      for (int64_t first = 0, stop; first < queries; first = stop) {
        stop = std::min(next_change(first, members), queries);
        const Chunk whole{member, members, first * members, stop * members};
        add(whole, ceil_div(whole.rows(), most_rows));
      }
  }

  int64_t size() const { return static_cast<int64_t>(list_.size()); }
  Chunk operator[](int64_t index) const { return list_[index].chunk; }

  // Of one KV head, on average.
  double scores() const {
    double sum = 0;
    for (const Entry& entry : list_) sum += entry.scores();
    return sum;
  }
  int64_t most_keys() const {
    int64_t most = 0;
    for (const Entry& entry : list_) most = std::max(most, entry.keys);
    return most;
  }
  int64_t most_rows() const {
    int64_t most = 0;
    for (const Entry& entry : list_) most = std::max(most, entry.chunk.rows());
    return most;
  }

  // Divides the chunks that have over one part in `least` of the work, and puts the longest first.
  void balance(int64_t least) {
    const double limit = scores() / least;
    for (const Entry& entry : std::exchange(list_, {})) {
      if (entry.scores() <= limit)
        list_.push_back(entry);
      else
        add(entry.chunk, static_cast<int64_t>(std::ceil(entry.scores() / limit)));
    }
    // Of two that are as long, the later rows go first, so that tasks seldom wait for their turn.
    std::reverse(list_.begin(), list_.end());
    std::stable_sort(list_.begin(), list_.end(),
                     [](const Entry& a, const Entry& b) { return a.scores() > b.scores(); });
  }

 private:
  // Each chunk converts its tiles afresh. With fewer rows, that would cost more than a cut saves.
  static constexpr int64_t kLeastLineRows = 32, kLeastRangeRows = 96;

  struct Entry {
    Chunk chunk;
    int64_t keys;  // in sight, on average over the KV heads

    double scores() const { return scores_worth(chunk.rows(), keys); }
  };

  // The next query that starts a line of the block mask, or whose range is a tile from the last.
  int64_t next_change(int64_t query, uint32_t members) const {
    const Sequence& sequence = p_->sequences[sequence_];
    const BlockMask& mask = p_->block_mask;
    int64_t stop = sequence.queries;
    if (mask && mask.queries >= ceil_div(kLeastLineRows, members))
      stop = std::min(stop, round_up(query + 1, mask.queries));
    const KeyRange* ranges = p_->ranges_of(sequence);
    for (int64_t i = query + ceil_div(kLeastRangeRows, members); ranges && i < stop; ++i) {
      const KeyRange own = ranges[i], last = ranges[i - 1];
      if (std::abs(own.first - last.first) + std::abs(own.stop - last.stop) >= kTileKeys) return i;
    }
    return stop;
  }

  // Adds rows as up to `parts` chunks of whole blocks.
  void add(Chunk whole, int64_t parts) {
    const int64_t rows = round_up(ceil_div(whole.rows(), parts), block_rows_);
    for (Chunk part = whole; part.first_row < whole.stop_row; part.first_row += rows) {
      part.stop_row = std::min(part.first_row + rows, whole.stop_row);
      list_.push_back({part, keys_in_sight(part)});
    }
  }

  int64_t keys_in_sight(Chunk chunk) const {
    const int64_t heads = p_->block_mask.differs_by_head() ? p_->kv_heads : 1;
    int64_t sum = 0;
    for (Task task = task_of(*p_, sequence_, 0, chunk); task.kv_head < heads; ++task.kv_head)
      sum += MaskLines(*p_, task).count_shown({task.first_key, task.stop_key}) / heads;
    return sum;
  }

  const Problem* p_ = nullptr;
  int64_t sequence_ = 0, block_rows_ = 0;
  std::vector<Entry> list_;
};

}  // namespace anyattn
