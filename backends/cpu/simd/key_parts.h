// Cuts a sequence's keys into parts, each with a softmax of its own. Those are joined in order, so
// a result depends on where the parts start, and not on which thread computes which.
#pragma once

#include "views.h"

namespace anyattn {

// Further than any key is from any query, yet safe to add to a position.
constexpr int64_t kUnbounded = int64_t{1} << 56;

// The first 16 parts have `keys` keys. From then on, each 8 are twice as long as the 8 before, so
// a long sequence has few, and none moves as the sequence grows.
struct KeyParts {
  int64_t origin = 0;  // where part 0 starts, which may be before key 0
  int64_t keys = kUnbounded;

  int64_t index_of(int64_t key) const {
    const int64_t units = (key - origin) / keys;
    if (units < 16) return units;
    const int doublings = 60 - __builtin_clzll(units);
    return 8 * doublings + (units >> doublings);
  }

  int64_t start_of(int64_t index) const {
    return origin + keys * (index < 16 ? index : (8 + index % 8) << (index / 8 - 1));
  }

  // The part that starts nearest to a key.
  int64_t nearest(int64_t key) const {
    const int64_t index = index_of(key);
    return index + (key - start_of(index) > start_of(index + 1) - key);
  }
};

}  // namespace anyattn
