// A call of attention as the kernels see it, and the interface of one instruction set's build.
#pragma once

#include "views.h"

namespace anyattn {

// Keys in a tile. One uint64_t says which of them a query sees.
constexpr int kTileKeys = 64;
// Further than any key is from any query, yet safe to add to a position.
constexpr int64_t kUnbounded = int64_t{1} << 56;

constexpr float kCoarseLse = 256;  // `COARSE_LSE` in calls.py

// One line of `AttentionPlan.sequences`.
struct Sequence {
  int64_t queries, keys;
  int64_t offset;                             // the position of query 0
  int64_t first_slot;                         // how far into the first page key 0 lies
  int64_t query_start, key_start;             // along the token axes; 0 unless sequences are packed
  size_t first_page = 0, first_position = 0;  // its parts of `table` and `key_positions`
};

// How many of `count` rising positions lie before `position`.
inline int64_t count_before(const int64_t* positions, int64_t count, int64_t position) {
  if (count == 0 || positions[count - 1] < position) return count;
  if (positions[0] >= position) return 0;
  return std::lower_bound(positions, positions + count, position) - positions;
}

// Packed sequences share arrays whose batch is 1. That axis broadcasts, so a view is indexed by the
// sequence either way.
struct Problem {
  int64_t batch, kv_heads, group, queries, keys, head_dim, value_dim;
  bool is_packed;
  View q, k, v;             // with pages, k and v are [pages, Hkv, page_size, D]; the mass has no v
  View k_scales, v_scales;  // [pages, Hkv, page_size, 1], where k and v hold codes
  View key_center;          // float32 [1, 1, Hkv, D], if it is to be added to every decoded key
  int64_t k_offsets[kTileKeys], v_offsets[kTileKeys];  // of consecutive tokens, from the first
  View out, lse;
  View mass;  // float32 [B, Hkv, S], which is added to; with pages it has a line a sequence
  View mask, bias, extra_bias;
  // The jvp reads dq, dk and dv, and writes d_out. The vjp reads d_out. It writes dq and each row's
  // part of d_sinks, and adds to dk and dv, which are float32 [1, head_count, S, D].
  View dq, dk, dv, d_out, d_sinks;
  View d_lse;  // for the vjp, if the loss depends on lse
  // The KV heads to work on, counted through the batch. Only the vjp may leave some out.
  int64_t first_head, head_count;
  float scale, softcap;  // a softcap of 0 is none
  int64_t left, right;   // key j is visible from position p where -left <= j - p <= right
  std::vector<Sequence> sequences;
  std::vector<float> slopes;           // [sequences, Hq], or empty
  std::vector<float> sinks;            // [Hq], or empty
  int64_t page_size;                   // 0 without pages
  std::vector<int32_t> table;          // each sequence's pages, one after another
  std::vector<int64_t> key_positions;  // likewise, rising; empty where key j is at j

  int64_t line_of(int64_t sequence) const { return is_packed ? 0 : sequence; }
  const int64_t* positions_of(const Sequence& sequence) const {
    return key_positions.empty() ? nullptr : key_positions.data() + sequence.first_position;
  }
  bool has_small_pages() const { return page_size % kTileKeys != 0; }  // or of an odd size
  // Whether a token's heads lie together, as in [tokens, Hkv, D].
  bool has_adjacent_heads() const {
    return k.strides[1] && (!k.strides[2] || std::abs(k.strides[1]) < std::abs(k.strides[2]));
  }
};

// Lets a head's tasks add to its keys' sums in a fixed order. Each says up to which key it, and
// every task before it, has finished.
struct Turn {
  std::atomic<int64_t>*before = nullptr, *own = nullptr;

  void wait_for(int64_t key, StopCheck& stop_check) const {
    while (before && before->load(std::memory_order_acquire) < key && !stop_check.stopped())
      std::this_thread::yield();
  }
  void pass(int64_t key) const { own->store(key, std::memory_order_release); }
};

// Some rows of one KV head. Rows run through the group's query heads before the next query, so
// those that are computed together have nearly the same keys in sight.
struct Task {
  int64_t sequence, kv_head;
  int heads;              // `decode` may get the same rows of several KV heads, from `kv_head` on
  int64_t first_query;    // of the sequence
  uint32_t first_member;  // of the group
  int rows;
  int64_t first_key, stop_key;
  // Null if the task has all of its rows' keys. Otherwise it leaves `partial_floats` a row here.
  float* partial;
  Turn turn;
};

// A row's softmax over some keys: its maximum score, its sum, then the weighted sum of values.
constexpr int64_t partial_floats(int64_t value_dim) { return 2 + value_dim; }

struct Kernel {
  size_t (*scratch_floats)(const Problem&, int heads, int rows);
  void (*run)(const Problem&, const Task&, float* scratch, StopCheck&);
};

struct Build {
  const char* name;
  int decode_rows;  // up to this many rows a head, `decode` is the faster kernel
  int block_rows;   // `prefill` works on this many rows at a time
  Kernel decode, prefill, jvp, vjp, mass;
  // Joins the partial results of `count` tasks that split the keys, `stride` floats apart.
  void (*merge)(const Problem&, const Task&, int64_t count, int64_t stride);
};

// Each returns false if `interrupted` stopped it. The derivatives leave padding rows untouched.
bool attend(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attend_jvp(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attend_vjp(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attention_mass(const Problem&, const Build&, int threads, InterruptCheck interrupted);

}  // namespace anyattn
