// Puts a query's `key_indices` in order, without the repeats and the keys that it can't see.
#pragma once

#include <memory>

#include "problem.h"

namespace anyattn {

class KeyLists {
 public:
  KeyLists(const Problem& p, int64_t workers)
      : p_(p),
        bit_words_(std::min(ceil_div(p.keys, 64), kWordsAnEntry * p.list_length)),
        each_(round_up(p.list_length + 1 + bit_words_, 8)),
        memory_(p.lists_keys ? new int64_t[workers * each_] : nullptr) {}

  // Turns a task on a range of keys into one on the listed keys there, whose parts count
  // along the list. The list lasts until the worker's next.
  void narrow(Task& task, int worker) const {
    int64_t* const list = memory_.get() + worker * each_;
    const int64_t count =
        p_.has_long_indices ? read<int64_t>(task, list) : read<int32_t>(task, list);
    const int64_t kept = sort_and_drop_repeats(list, count, {task.first_key, task.stop_key});
    task.listed = list;
    task.first_key = std::min(task.keys_of_parts().first, kept);
    task.stop_key = std::min(task.keys_of_parts().stop, kept);
  }

 private:
  // Marking keys in a bitmap is quicker than sorting them, unless it has more words than this.
  static constexpr int64_t kWordsAnEntry = 16;

  template <class Index>
  int64_t read(const Task& task, int64_t* list) const {
    const int64_t token = p_.sequences[task.sequence].query_start + task.first_query;
    const int64_t first = task.first_key, stop = task.stop_key, stride = p_.key_indices.strides[3];
    const char* const from = p_.key_indices.at(task.sequence, task.kv_head, token);
    int64_t count = 0;
    for (int64_t i = 0, length = p_.list_length; i < length; ++i) {
      Index key;
      std::memcpy(&key, from + i * stride, sizeof key);
      list[count] = key;
      count += key >= first && key < stop;
    }
    return count;
  }

  int64_t sort_and_drop_repeats(int64_t* list, int64_t count, KeyRange keys) const {
    const int64_t words = ceil_div(keys.stop - keys.first, 64);
    if (words > bit_words_) {
      std::sort(list, list + count);
      return std::unique(list, list + count) - list;
    }
    uint64_t* const bits = reinterpret_cast<uint64_t*>(list + p_.list_length + 1);
    std::fill_n(bits, words, 0);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t place = list[i] - keys.first;
      bits[place / 64] |= uint64_t{1} << place % 64;
    }
    int64_t kept = 0;
    for (int64_t word = 0; word < words; ++word)
      for (uint64_t left = bits[word]; left; left &= left - 1)
        list[kept++] = keys.first + 64 * word + __builtin_ctzll(left);
    return kept;
  }

  const Problem& p_;
  const int64_t bit_words_, each_;
  const std::unique_ptr<int64_t[]> memory_;
};

}  // namespace anyattn
