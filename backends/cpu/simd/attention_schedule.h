// Cuts attention into tasks. Each sequence is cut on its own, for the kernel that suits it, and
// into as many tasks as its share of the work calls for. Only the kernel and the parts of the keys
// decide a result's bits, so those follow the sequence's own sizes, and never its share.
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
  int64_t splits = 1;  // tasks along the keys of one chunk, which share out the parts
  KeyParts parts = {};
  int64_t first_part = 0, part_count = 1;  // those that have keys in sight
  int64_t first_task = 0;
  int64_t first_partial = 0;  // in floats

  int64_t unsplit_tasks() const { return ceil_div(heads, task_heads) * chunks; }
  int64_t tasks() const { return unsplit_tasks() * splits; }
};

class AttentionSchedule {
 public:
  // For the forward pass, whose tasks may split the keys.
  AttentionSchedule(const Problem& p, const Build& build, int threads)
      : p_(p),
        build_(build),
        block_rows_(p.is_invariant ? build.decode_rows : build.block_rows),
        most_rows_(p.is_invariant ? block_rows_
                                  : most_rows(kTaskStateBytes, p.head_dim + p.value_dim + 1)) {
    list_sequences(build.prefill, threads);
    for (Cut& cut : cuts_) {
      // Where a row's sums may not follow the number of queries, one kernel has to take them all.
      const bool decodes = p.is_invariant || p.rows_together(cut.sequence) <= build.decode_rows;
      decodes ? cut_for_decode(cut) : cut_for_prefill(cut);
    }
    number_tasks();
  }

  // For a kernel whose tasks have all of their rows' keys, and keep `row_floats` for each row.
  AttentionSchedule(const Problem& p, const Build& build, int threads, const Kernel& kernel,
                    int64_t row_floats)
      : p_(p),
        build_(build),
        block_rows_(build.block_rows),
        most_rows_(most_rows(kWholeRowsStateBytes, row_floats)) {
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
    task.parts = cut.parts;
    task.first_part = cut.first_part, task.stop_part = cut.first_part + cut.part_count;
    if (cut.splits == 1) return task;

    const int64_t split = index % cut.splits;
    task.first_part = first_part_of(cut, task, split);
    task.stop_part = first_part_of(cut, task, split + 1);
    task.part_stride = part_stride(cut);
    const int64_t earlier = index / cut.splits * cut.part_count + task.first_part - cut.first_part;
    task.partial = partials + cut.first_partial + earlier * task.part_stride;
    if (p_.lists_keys) return task;  // It takes its parts once it has its list.
    const KeyRange keys = task.keys_of_parts().within({task.first_key, task.stop_key});
    task.first_key = std::min(keys.first, keys.stop), task.stop_key = keys.stop;
    return task;
  }

 private:
  // A task's queries and sums should stay in a core's L2 cache while K and V stream past them.
  static constexpr int64_t kTaskStateBytes = 384 << 10;
  // The derivatives keep more a row, and a second visit to the keys costs them more.
  static constexpr int64_t kWholeRowsStateBytes = 576 << 10;
  static constexpr int64_t kMaxTaskRows = 768, kMaxGroupRows = 192;
  // A part costs `decode` about as much as 8 more keys, and `prefill` as much as a tile.
  static constexpr int64_t kDecodePartKeys = 512, kPrefillPartKeys = 1024;
  // A sequence with so many blocks of rows has work for many threads, and needs no parts.
  static constexpr int64_t kAmpleBlocks = 64;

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
      cut.sparse = SparseChunks(p_, cut.sequence, block_rows_, most_rows_);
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
    const int64_t blocks = ceil_div(rows_of(cut), block_rows_), each = most_rows_ / block_rows_;
    cut.task_rows = ceil_div(blocks, std::max(ceil_div(blocks, each), least)) * block_rows_;
    cut.chunks = ceil_div(rows_of(cut), cut.task_rows);
  }

  // Gives each query's rows chunks of their own: `least` of them, if they fill that many blocks.
  void cut_groups(Cut& cut, int64_t least) const {
    const int64_t most = p_.is_invariant ? most_rows_ : kMaxGroupRows;
    const int64_t chunks = std::max(least, ceil_div(p_.group, most));
    cut.task_rows = std::min(p_.group, round_up(ceil_div(p_.group, chunks), block_rows_));
    cut.chunks = p_.sequences[cut.sequence].queries * ceil_div(p_.group, cut.task_rows);
  }

  // What parts have to cover: whole tiles of the sequence's keys, or of each query's list.
  KeyRange span_of(const Cut& cut) const {
    if (p_.lists_keys) return {0, cut.keys};
    const Sequence& sequence = p_.sequences[cut.sequence];
    const KeyRange keys = visible_range(p_, cut.sequence, 0, sequence.queries - 1);
    return {sequence.tile_start(keys.first), keys.stop};
  }

  static void cut_keys(Cut& cut, KeyRange span, KeyParts parts) {
    cut.parts = parts, cut.first_part = parts.index_of(span.first);
    cut.part_count = parts.index_of(std::max(span.first, span.stop - 1)) + 1 - cut.first_part;
  }

  // Each split gets about as many of the keys that `whole` can see.
  int64_t first_part_of(const Cut& cut, const Task& whole, int64_t split) const {
    if (p_.lists_keys || cut.splits == cut.part_count || split % cut.splits == 0)
      return cut.first_part + split * cut.part_count / cut.splits;
    const KeyRange keys = {whole.first_key, whole.stop_key};
    const MaskLines lines(p_, whole);
    const int64_t key = lines.shown_after(keys, lines.count_shown(keys) / cut.splits * split);
    const int64_t part = cut.parts.nearest(std::max(key, cut.parts.origin));
    return std::clamp(part, cut.first_part, cut.first_part + cut.part_count);
  }

  // The floats that a task leaves for `merge`, for each of its parts.
  int64_t part_stride(const Cut& cut) const {
    return cut.splits > 1 ? cut.task_heads * cut.task_rows * partial_floats(p_.value_dim) : 0;
  }

  void cut_for_prefill(Cut& cut) const {
    const int64_t queries = p_.sequences[cut.sequence].queries;
    const int64_t blocks = cut.heads * ceil_div(rows_of(cut), block_rows_);
    const KeyRange span = span_of(cut);
    const int64_t keys = span.stop - span.first;
    if (blocks < kAmpleBlocks && keys >= 8 * queries) {
      const int64_t most = std::min<int64_t>(16, ceil_div(kAmpleBlocks, blocks));
      const int64_t each = ceil_div(keys, std::clamp<int64_t>(keys / kPrefillPartKeys, 1, most));
      // A list's length may be a neighbour's, so it must not move the parts.
      cut_keys(cut, span,
               {span.first, p_.lists_keys ? kPrefillPartKeys : round_up(each, kTileKeys)});
    }
    cut.splits = cut.part_count;
    const int64_t wanted = share_of(cut);
    if (p_.rows_together(cut.sequence) == p_.group && !p_.is_sparse()) {
      // One query at a time. Each key is read once, unless a thread would then have no task.
      const int64_t threads = ceil_div(wanted, kTasksPerThread);
      return cut_groups(cut, ceil_div(threads, cut.heads * queries * cut.splits));
    }
    cut_rows(cut, ceil_div(wanted, cut.heads * cut.splits));
  }

  void cut_for_decode(Cut& cut) const {
    cut.kernel = &build_.decode;
    if (p_.lists_keys) {
      cut_groups(cut, 1);
    } else {
      cut_rows(cut, 1);
      cut.task_rows = std::min(cut.task_rows, rows_of(cut));
    }
    const KeyRange span = span_of(cut);
    if (!p_.is_invariant || p_.lists_keys)
      cut_keys(cut, span, {span.first, kDecodePartKeys});
    else if (p_.left == kUnbounded)  // Behind a window, which key is the first follows the chunks.
      cut_keys(cut, span, {p_.sequences[cut.sequence].tile_start(0), kDecodePartKeys});
    else
      cut_keys(cut, span, {span.first, kUnbounded});

    // Heads that are best read together are parted only when there are no more keys to share out.
    const int64_t wanted = ceil_div(share_of(cut), cut.chunks);
    const int64_t least = ceil_div(cut.heads, cut.chunks > 1 ? 1 : p_.heads_together());
    cut.splits = std::min(cut.part_count, ceil_div(wanted, least));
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
      partial_floats_ += cut.unsplit_tasks() * cut.part_count * part_stride(cut);
      scratch_floats_ =
          std::max(scratch_floats_, cut.kernel->scratch_floats(p_, cut.task_heads, cut.task_rows));
    }
  }

  const Problem& p_;
  const Build& build_;
  const int64_t block_rows_, most_rows_;
  std::vector<Cut> cuts_;
  double work_ = 0;
  int threads_ = 1;
  int64_t wanted_ = 1, tasks_ = 0;
  size_t scratch_floats_ = 0, partial_floats_ = 0;
};

}  // namespace anyattn
