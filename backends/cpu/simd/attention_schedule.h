// Cuts attention into tasks. Each sequence is cut on its own, for the kernel that suits it, and
// into as many tasks as its share of the work calls for.
#pragma once

#include "chunks.h"

namespace anyattn {

// How one sequence is cut. Its tasks run through the splits, then the chunks, then the heads.
struct Cut {
  int64_t sequence;
  const Kernel* kernel;
  int64_t first_head, heads;  // the KV heads that the call works on
  double work;                // in multiply-adds
  int64_t keys = 0;           // the most that its rows, or a sparse chunk's, can see between them
  SparseChunks sparse = {};   // empty if the chunks are even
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
  AttentionSchedule(const Problem& p, const Build& build, int threads)
      : p_(p), build_(build), most_rows_(most_rows(kTaskStateBytes, p.head_dim + p.value_dim + 1)) {
    list_sequences(build.prefill, threads);
    for (Cut& cut : cuts_) {
      if (p.rows_together(cut.sequence) <= build.decode_rows)
        cut_for_decode(cut);
      else if (p.rows_together(cut.sequence) == p.group && !p.is_sparse())
        cut_for_large_groups(cut);
      else
        cut_for_prefill(cut);
    }
    number_tasks();
  }

  // For a kernel whose tasks have all of their rows' keys, and keep `row_floats` for each row.
  AttentionSchedule(const Problem& p, const Build& build, int threads, const Kernel& kernel,
                    int64_t row_floats)
      : p_(p), build_(build), most_rows_(most_rows(kWholeRowsStateBytes, row_floats)) {
    list_sequences(kernel, threads);
    for (Cut& cut : cuts_)
      p.lists_keys ? cut_groups(cut, 1) : cut_rows(cut, ceil_div(share_of(cut), cut.heads));
    number_tasks();
  }

  int threads() const { return threads_; }
  int64_t tasks() const { return tasks_; }
  int64_t workers() const { return std::min<int64_t>(threads_, tasks_); }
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
    const int64_t head = index / cut.splits / cut.chunks * cut.task_heads;
    const Chunk chunk = chunk_of(cut, index / cut.splits % cut.chunks);
    Task task = task_of(p_, cut.sequence, cut.first_head + head, chunk);
    task.heads = static_cast<int>(std::min(cut.task_heads, cut.heads - head));
    if (cut.splits == 1) return task;

    task.partial = partials + cut.first_partial + index * partial_floats_of(cut);
    if (p_.lists_keys) return task;  // It takes its share once it has its list.

    // Each split gets as many of the visible keys.
    const KeyRange keys = {task.first_key, task.stop_key};
    const MaskLines lines(p_, task);
    const int64_t share = round_up(ceil_div(lines.count_shown(keys), cut.splits), kTileKeys);
    task.first_key = lines.shown_after(keys, index % cut.splits * share);
    task.stop_key = lines.shown_after({task.first_key, keys.stop}, share);
    return task;
  }

 private:
  // A task's queries and sums should stay in a core's L2 cache while K and V stream past them.
  static constexpr int64_t kTaskStateBytes = 384 << 10;
  // The derivatives keep more a row, and a second visit to the keys costs them more.
  static constexpr int64_t kWholeRowsStateBytes = 576 << 10;
  static constexpr int64_t kMaxTaskRows = 768, kMaxTaskHeads = 32, kMaxGroupRows = 192;
  static constexpr int64_t kMinSplitKeys = 4 * kTileKeys;

  int64_t rows_of(const Cut& cut) const { return p_.sequences[cut.sequence].queries * p_.group; }

  // Of a task, in whole blocks.
  int64_t most_rows(int64_t state_bytes, int64_t row_floats) const {
    const int64_t fitting = std::min(kMaxTaskRows, state_bytes / (4 * row_floats));
    return std::max<int64_t>(fitting / build_.block_rows, 1) * build_.block_rows;
  }

  Chunk chunk_of(const Cut& cut, int64_t index) const {
    if (p_.is_sparse()) return cut.sparse[index];
    // Under a causal mask the last rows have the most keys, so they start first.
    index = cut.chunks - 1 - index;
    const int64_t together = p_.rows_together(cut.sequence),
                  each = ceil_div(together, cut.task_rows);
    const int64_t start = index / each * together, first_row = start + index % each * cut.task_rows;
    const int64_t stop_row = std::min(first_row + cut.task_rows, start + together);
    return {0, static_cast<uint32_t>(p_.group), first_row, stop_row};
  }

  // Finds the cut's keys and work.
  void measure(Cut& cut) const {
    const Sequence& sequence = p_.sequences[cut.sequence];
    cut.keys = std::min(sequence.keys, p_.left + p_.right + sequence.queries);
    double scores = scores_worth(rows_of(cut), cut.keys);
    if (p_.lists_keys) {
      cut.keys = std::min(cut.keys, p_.list_length);
      scores = sequence.queries * scores_worth(p_.group, cut.keys);
    }
    if (p_.is_sparse()) {
      cut.sparse = SparseChunks(p_, cut.sequence, build_.block_rows, most_rows_);
      cut.keys = cut.sparse.most_keys(), scores = cut.sparse.scores();
    }
    cut.work = cut.heads * scores * (p_.head_dim + p_.value_dim + 1);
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
      measure(cut);
      work_ += cut.work;
      cuts_.push_back(std::move(cut));
    }
    threads_ = static_cast<int>(std::clamp<double>(work_ / kWorkPerThread, 1, threads));
    wanted_ = threads_ == 1 ? 1 : threads_ * kTasksPerThread;
  }

  // How many of the wanted tasks fall to a sequence. A rounding error must not add one.
  int64_t share_of(const Cut& cut) const {
    return 1 + static_cast<int64_t>(wanted_ * cut.work / work_ * (1 - 1e-9));
  }

  // Cuts a head's rows into at least `least` chunks of whole blocks.
  void cut_rows(Cut& cut, int64_t least) const {
    if (p_.is_sparse()) {
      cut.sparse.balance(least);
      cut.task_rows = cut.sparse.most_rows(), cut.chunks = cut.sparse.size();
      return;
    }
    const int64_t block = build_.block_rows, blocks = ceil_div(rows_of(cut), block);
    const int64_t each = most_rows_ / block;
    cut.task_rows = ceil_div(blocks, std::max(ceil_div(blocks, each), least)) * block;
    cut.chunks = ceil_div(rows_of(cut), cut.task_rows);
  }

  // Gives each query's rows chunks of their own: `least` of them, if they fill that many blocks.
  void cut_groups(Cut& cut, int64_t least) const {
    const int64_t parts = std::max(least, ceil_div(p_.group, kMaxGroupRows));
    cut.task_rows = std::min(p_.group, round_up(ceil_div(p_.group, parts), build_.block_rows));
    cut.chunks = p_.sequences[cut.sequence].queries * ceil_div(p_.group, cut.task_rows);
  }

  // For one query at a time, on many heads that share keys. Each key is read once, unless there are
  // too few to give every thread some.
  void cut_for_large_groups(Cut& cut) const {
    const int64_t groups = cut.heads * p_.sequences[cut.sequence].queries;
    const int64_t wanted = share_of(cut), for_threads = ceil_div(wanted, kTasksPerThread);
    split_keys(cut, ceil_div(std::min(wanted, 2 * for_threads), groups));
    cut_groups(cut, ceil_div(for_threads, groups * cut.splits));
  }

  void split_keys(Cut& cut, int64_t most) const {
    cut.splits = std::clamp<int64_t>(cut.keys / kMinSplitKeys, 1, most);
  }

  void cut_for_prefill(Cut& cut) const {
    const int64_t blocks = ceil_div(rows_of(cut), build_.block_rows), wanted = share_of(cut);
    // Every chunk reads K and V again. So where there are keys enough to split, chunks stay big.
    const int64_t most = cut.keys >= wanted_ * kMinSplitKeys ? ceil_div(blocks, 4) : blocks;
    cut_rows(cut, std::min(most, ceil_div(wanted, cut.heads)));
    split_keys(cut, ceil_div(wanted, cut.heads * cut.chunks));
  }

  void cut_for_decode(Cut& cut) const {
    const int64_t wanted = share_of(cut);
    cut.kernel = &build_.decode;
    if (p_.lists_keys) {
      cut_groups(cut, 1);
      return split_keys(cut, ceil_div(wanted, cut.heads * cut.chunks));
    }
    cut.task_rows = rows_of(cut);
    if (p_.is_sparse()) cut_rows(cut, 1);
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
  const int64_t most_rows_;
  std::vector<Cut> cuts_;
  double work_ = 0;
  int threads_ = 1;
  int64_t wanted_ = 1, tasks_ = 0;
  size_t scratch_floats_ = 0, partial_floats_ = 0;
};

}  // namespace anyattn
