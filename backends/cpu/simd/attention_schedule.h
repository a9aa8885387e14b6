// Cuts attention into tasks. Each sequence is cut on its own, for the kernel that suits it, and
// into as many tasks as its share of the work calls for.
#pragma once

#include "problem.h"

namespace anyattn {

// How one sequence is cut. Its tasks run through the splits, then the chunks, then the heads.
struct Cut {
  int64_t sequence;
  const Kernel* kernel;
  int64_t first_head, heads;  // the KV heads that the call works on
  double work;                // in multiply-adds
  int64_t task_rows = 0;
  int64_t task_heads = 1;
  int64_t chunks = 1;  // tasks along the rows of one head
  int64_t splits = 1;  // tasks along the keys of one chunk
  int64_t first_task = 0;
  int64_t first_partial = 0;  // in floats

  int64_t tasks() const { return ceil_div(heads, task_heads) * chunks * splits; }
};

class AttentionSchedule {
 public:
  // For the forward pass, whose tasks may split the keys.
  AttentionSchedule(const Problem& p, const Build& build, int threads) : p_(p), build_(build) {
    list_sequences(build.prefill, threads);
    for (Cut& cut : cuts_) {
      if (rows_of(cut) <= build.decode_rows)
        cut_for_decode(cut);
      else
        cut_for_prefill(cut);
    }
    number_tasks();
  }

  // For a kernel whose tasks have all of their rows' keys, and keep `row_floats` for each row.
  AttentionSchedule(const Problem& p, const Build& build, int threads, const Kernel& kernel,
                    int64_t row_floats)
      : p_(p), build_(build) {
    list_sequences(kernel, threads);
    for (Cut& cut : cuts_)
      cut_rows(cut, kWholeRowsStateBytes / (4 * row_floats), ceil_div(share_of(cut), cut.heads));
    number_tasks();
  }

  int threads() const { return threads_; }
  int64_t tasks() const { return tasks_; }
  size_t scratch_floats() const { return scratch_floats_; }
  size_t all_partial_floats() const { return partial_floats_; }
  const std::vector<Cut>& cuts() const { return cuts_; }

  // What one of a cut's tasks leaves for `merge`.
  int64_t partial_floats_of(const Cut& cut) const {
    return cut.splits > 1 ? cut.task_heads * cut.task_rows * partial_floats(p_.value_dim) : 0;
  }

  const Cut& cut_of(int64_t index) const {
    const auto is_before = [](int64_t index, const Cut& cut) { return index < cut.first_task; };
    return std::upper_bound(cuts_.begin(), cuts_.end(), index, is_before)[-1];
  }

  // `index` counts within the cut.
  Task task(const Cut& cut, int64_t index, float* partials = nullptr) const {
    const Sequence& sequence = p_.sequences[cut.sequence];
    const int64_t split = index % cut.splits;
    const int64_t head = index / cut.splits / cut.chunks * cut.task_heads;
    // Under a causal mask the last rows have the most keys, so they start first.
    const int64_t chunk = cut.chunks - 1 - index / cut.splits % cut.chunks;
    const int64_t first_row = chunk * cut.task_rows;
    const int64_t stop_row = std::min(first_row + cut.task_rows, rows_of(cut));
    Task task{};
    task.sequence = cut.sequence;
    task.kv_head = cut.first_head + head;
    task.heads = static_cast<int>(std::min(cut.task_heads, cut.heads - head));
    task.first_query = first_row / p_.group, task.first_member = first_row % p_.group;
    task.rows = static_cast<int>(stop_row - first_row);

    const auto key = [&, positions = p_.positions_of(sequence)](int64_t position) {
      return positions ? count_before(positions, sequence.keys, position)
                       : std::clamp<int64_t>(position, 0, sequence.keys);
    };
    const int64_t first = key(sequence.offset + task.first_query - p_.left);
    const int64_t stop = key(sequence.offset + (stop_row - 1) / p_.group + p_.right + 1);
    const int64_t share = round_up(ceil_div(stop - first, cut.splits), kTileKeys);
    task.first_key = std::min(stop, first + split * share);
    task.stop_key = std::min(stop, task.first_key + share);
    if (cut.splits > 1)
      task.partial = partials + cut.first_partial + index * partial_floats_of(cut);
    return task;
  }

 private:
  // A task's queries and sums should stay in a core's L2 cache while K and V stream past them.
  static constexpr int64_t kTaskStateBytes = 384 << 10;
  // The derivatives keep more a row, and a second visit to the keys costs them more.
  static constexpr int64_t kWholeRowsStateBytes = 576 << 10;
  static constexpr int64_t kMaxTaskRows = 768, kMaxTaskHeads = 32;
  static constexpr int64_t kMinSplitKeys = 4 * kTileKeys;

  int64_t rows_of(const Cut& cut) const { return p_.sequences[cut.sequence].queries * p_.group; }

  // The most keys that the sequence's queries can see between them.
  int64_t keys_of(const Cut& cut) const {
    const Sequence& sequence = p_.sequences[cut.sequence];
    return std::min(sequence.keys, p_.left + p_.right + sequence.queries);
  }

  // Starts a cut for each sequence that has rows, and decides how many threads they are worth.
  void list_sequences(const Kernel& kernel, int threads) {
    cuts_.reserve(p_.sequences.size());
    for (size_t index = 0; index < p_.sequences.size(); ++index) {
      const int64_t own = p_.line_of(index) * p_.kv_heads;
      const int64_t first = std::max<int64_t>(p_.first_head - own, 0);
      const int64_t stop = std::min(p_.first_head + p_.head_count - own, p_.kv_heads);
      Cut cut{static_cast<int64_t>(index), &kernel, first, stop - first, 0};
      if (cut.heads <= 0 || rows_of(cut) == 0) continue;
      // Reading a key takes as long as multiplying it with about 8 rows.
      cut.work = cut.heads * (rows_of(cut) + 8.0) * std::max<int64_t>(keys_of(cut), 1) *
                 (p_.head_dim + p_.value_dim + 1);
      work_ += cut.work;
      cuts_.push_back(cut);
    }
    threads_ = static_cast<int>(std::clamp<double>(work_ / kWorkPerThread, 1, threads));
    wanted_ = threads_ == 1 ? 1 : threads_ * kTasksPerThread;
  }

  // How many of the wanted tasks fall to a sequence. A rounding error must not add one.
  int64_t share_of(const Cut& cut) const {
    return 1 + static_cast<int64_t>(wanted_ * cut.work / work_ * (1 - 1e-9));
  }

  // Cuts a head's rows into at least `least` chunks of whole blocks, each of `fitting` rows at
  // most.
  void cut_rows(Cut& cut, int64_t fitting, int64_t least) const {
    const int64_t block = build_.block_rows, blocks = ceil_div(rows_of(cut), block);
    const int64_t each = std::max<int64_t>(std::min(kMaxTaskRows, fitting) / block, 1);
    cut.task_rows = ceil_div(blocks, std::max(ceil_div(blocks, each), least)) * block;
    cut.chunks = ceil_div(rows_of(cut), cut.task_rows);
  }

  void split_keys(Cut& cut, int64_t most) const {
    cut.splits = std::clamp<int64_t>(keys_of(cut) / kMinSplitKeys, 1, most);
  }

  void cut_for_prefill(Cut& cut) const {
    const int64_t blocks = ceil_div(rows_of(cut), build_.block_rows), wanted = share_of(cut);
    // Every chunk reads K and V again. So where there are keys enough to split, chunks stay big.
    const int64_t most = keys_of(cut) >= wanted_ * kMinSplitKeys ? ceil_div(blocks, 4) : blocks;
    cut_rows(cut, kTaskStateBytes / (4 * (p_.head_dim + p_.value_dim + 1)),
             std::min(most, ceil_div(wanted, cut.heads)));
    split_keys(cut, ceil_div(wanted, cut.heads * cut.chunks));
  }

  void cut_for_decode(Cut& cut) const {
    const int64_t wanted = share_of(cut);
    cut.kernel = &build_.decode;
    cut.task_rows = rows_of(cut);
    if (!p_.has_adjacent_heads() && !p_.has_small_pages())
      return split_keys(cut, ceil_div(wanted, cut.heads));
    // One head alone would read a little of every token or page, so tasks share out the keys first.
    const int64_t least = ceil_div(cut.heads, kMaxTaskHeads);
    split_keys(cut, ceil_div(wanted, least));
    cut.task_heads = ceil_div(cut.heads, std::max(least, ceil_div(wanted, cut.splits)));
  }

  // The longest tasks start first, so that the threads finish together.
  void number_tasks() {
    std::sort(cuts_.begin(), cuts_.end(), [](const Cut& a, const Cut& b) {
      return std::pair(-a.work / a.tasks(), a.sequence) <
             std::pair(-b.work / b.tasks(), b.sequence);
    });
    for (Cut& cut : cuts_) {
      cut.first_task = tasks_, cut.first_partial = partial_floats_;
      tasks_ += cut.tasks();
      partial_floats_ += cut.tasks() * partial_floats_of(cut);
      scratch_floats_ =
          std::max(scratch_floats_, cut.kernel->scratch_floats(p_, cut.task_heads, cut.task_rows));
    }
  }

  const Problem& p_;
  const Build& build_;
  std::vector<Cut> cuts_;
  double work_ = 0;
  int threads_ = 1;
  int64_t wanted_ = 1, tasks_ = 0;
  size_t scratch_floats_ = 0, partial_floats_ = 0;
};

}  // namespace anyattn
