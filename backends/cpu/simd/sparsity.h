// What key ranges and a block mask leave in sight of some of a task's queries.
#pragma once

#include "problem.h"

namespace anyattn {

// The key ranges of the queries from `first` to `last`, taken together.
struct JointRanges {
  KeyRange any = {0, kUnbounded};  // holds every key that one of them sees
  KeyRange all = {0, kUnbounded};  // the keys that all see

  JointRanges(const Problem& p, int64_t sequence, int64_t first, int64_t last) {
    const KeyRange* ranges = p.ranges_of(p.sequences[sequence]);
    if (!ranges) return;
    any = kNoKeys;
    for (const KeyRange* range = ranges + first; range <= ranges + last; ++range) {
      any = {std::min(any.first, range->first), std::max(any.stop, range->stop)};
      all = all.within(*range);
    }
  }
};

// The lines of the block mask that a task's heads use, for its queries from `first` to `last`.
class MaskLines {
 public:
  MaskLines(const Problem& p, const Task& task, int64_t first, int64_t last) : mask_(p.block_mask) {
    if (!mask_) return;
    first_line_ = mask_.line(task.sequence, task.kv_head * p.group + task.lowest_member, first);
    heads_ = mask_.differs_by_head() ? int64_t{task.heads} * task.members : 1;
    lines_ = last / mask_.queries - first / mask_.queries + 1;
  }
  MaskLines(const Problem& p, const Task& task)
      : MaskLines(p, task, task.first_query, p.block_mask ? task.last_query() : 0) {}

  int64_t heads() const { return heads_; }
  int64_t lines() const { return lines_; }  // of each head
  const char* line(int64_t head, int64_t index) const {
    return first_line_ + head * mask_.entries.strides[1] + index * mask_.entries.strides[2];
  }

  // These two go by the keys that any line shows, or by all keys if the mask isn't coarse.
  int64_t count_shown(KeyRange keys) const { return scan(keys, kUnbounded).passed; }
  // The shown key that has `count` others before it, or else `keys.stop`.
  int64_t shown_after(KeyRange keys, int64_t count) const { return scan(keys, count).key; }

 private:
  struct Place {
    int64_t key, passed;
  };

  Place scan(KeyRange keys, int64_t most) const {
    if (!mask_.is_coarse()) {
      const int64_t passed = std::min(keys.stop - keys.first, most);
      return {keys.first + passed, passed};
    }
    int64_t passed = 0, column = keys.first / mask_.keys;
    for (int64_t key = keys.first; key < keys.stop; key = ++column * mask_.keys) {
      if (!shows(column)) continue;
      const int64_t width = std::min((column + 1) * mask_.keys, keys.stop) - key;
      if (passed + width > most) return {key + most - passed, most};
      passed += width;
    }
    return {keys.stop, passed};
  }

  bool shows(int64_t column) const {
    for (int64_t head = 0; head < heads_; ++head)
      for (int64_t index = 0; index < lines_; ++index)
        if (line(head, index)[column * mask_.entries.strides[3]]) return true;
    return false;
  }

  const BlockMask& mask_;
  const char* first_line_ = nullptr;
  int64_t heads_ = 0, lines_ = 0;
};

}  // namespace anyattn
