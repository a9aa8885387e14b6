// A call of attention as the kernels see it, and the interface of one instruction set's build.
#pragma once

#include "key_parts.h"
#include "mod_program.h"
#include "views.h"

namespace anyattn {

// Keys in a tile. One uint64_t says which of them a query sees.
constexpr int kTileKeys = 64;

constexpr float kCoarseLse = 256;  // `COARSE_LSE` in calls.py

// One line of `AttentionPlan.sequences`.
struct Sequence {
  int64_t queries, keys;
  int64_t offset;                  // the position of query 0
  int64_t first_slot;              // how far into the first page key 0 lies
  int64_t query_start, key_start;  // along the token axes; 0 unless sequences are packed
  // Where its parts of `table`, `key_positions` and `key_ranges` start.
  size_t first_page = 0, first_position = 0, first_range = 0;
  int64_t first_center = 0, stop_center = 0;  // among `key_centers`

  // Tiles start where large pages do, so they cross only pages that are small or of an odd size.
  // The first tile may start before key 0.
  int64_t tile_start(int64_t key) const { return key - (first_slot + key) % kTileKeys; }
};

// Keys by their index within a sequence.
struct KeyRange {
  int64_t first, stop;

  KeyRange within(KeyRange other) const {
    return {std::max(first, other.first), std::min(stop, other.stop)};
  }
};
// Every empty key range is kept as this, which adds nothing to the bounds of several.
constexpr KeyRange kNoKeys = {kUnbounded, 0};

struct BlockMask {
  View entries;           // bool [B, Hq, query blocks, key blocks]
  int64_t queries, keys;  // in a block; all of them, along an axis that broadcasts

  explicit operator bool() const { return static_cast<bool>(entries); }
  const char* line(int64_t sequence, int64_t head, int64_t query) const {
    return entries.at(sequence, head, query / queries);
  }
  bool differs_by_head() const { return entries.strides[1] != 0; }
  // Whether searching it for the next visible key costs little beside computing scores.
  bool is_coarse() const { return entries && 1.0 * queries * keys >= 64; }
};

// The parts of the generator that backend_api/dropout.py derives from the seed and the rate.
struct Dropout {
  bool is_on;
  uint32_t row_counter, key_counter;
  int32_t threshold;
  float kept_scale;

  explicit operator bool() const { return is_on; }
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
  bool is_invariant;        // A row's sums must not follow the number of its sequence's queries.
  View q, k, v;             // with pages, k and v are [pages, Hkv, page_size, D]; the mass has no v
  View k_scales, v_scales;  // [pages, Hkv, page_size, 1], where k and v hold codes
  View key_centers;  // float32 [1, Hkv, C, D], if each is to be added to a run of decoded keys
  int64_t k_offsets[kTileKeys], v_offsets[kTileKeys];  // of consecutive tokens, from the first
  View out, lse;
  bool wants_max;  // Each row's largest score then follows its lse.
  View mass;       // float32 [B, Hkv, S], which is added to; with pages it has a line a sequence
  View mask, bias, extra_bias;
  BlockMask block_mask;
  // If `lists_keys`, each query sees only those of `list_length` entries of `key_indices`, which is
  // [B, Hkv, L, K] and unchecked.
  bool lists_keys, has_long_indices;
  int64_t list_length;
  View key_indices;
  Dropout dropout;
  ModProgram mods;
  // The jvp reads dq, dk and dv, and writes d_out. The vjp reads d_out. It writes dq and each row's
  // part of d_sinks, and adds to dk and dv, which are float32 [1, head_count, S, D].
  View dq, dk, dv, d_out, d_sinks;
  View d_lse;   // for the vjp, if the loss depends on lse
  View d_bias;  // for the vjp, if wanted: float32, which is added to, and may broadcast
  // The memory of the sums that the vjp clears first: dk, dv, and d_bias if `first_head` is 0.
  std::vector<std::pair<char*, int64_t>> fresh_sums;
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
  std::vector<KeyRange> key_ranges;    // likewise, one for each query; or empty
  std::vector<int64_t> center_keys;    // the first key of each center's run, within its sequence

  int64_t line_of(int64_t sequence) const { return is_packed ? 0 : sequence; }
  const int64_t* positions_of(const Sequence& sequence) const {
    return key_positions.empty() ? nullptr : key_positions.data() + sequence.first_position;
  }
  const KeyRange* ranges_of(const Sequence& sequence) const {
    return key_ranges.empty() ? nullptr : key_ranges.data() + sequence.first_range;
  }
  // Whether tasks must look for their keys. Listed keys are found before a task starts.
  bool is_sparse() const { return !lists_keys && (block_mask || !key_ranges.empty()); }
  // The rows of a KV head that may share a visit to the keys.
  int64_t rows_together(int64_t sequence) const {
    return lists_keys ? group : sequences[sequence].queries * group;
  }
  // Whether V is the first columns of K, as in latent attention.
  bool has_v_in_k() const {
    return v.is_like(k) && v.dtype == k.dtype && v_scales.is_like(k_scales) &&
           value_dim <= head_dim && !key_centers;
  }
  bool has_small_pages() const { return page_size % kTileKeys != 0; }  // or of an odd size
  // Whether a token's heads lie together, as in [tokens, Hkv, D].
  bool has_adjacent_heads() const {
    return k.strides[1] && (!k.strides[2] || std::abs(k.strides[1]) < std::abs(k.strides[2]));
  }
  // How many heads a decode task should have. One alone could read a little of every token or page.
  int64_t heads_together() const {
    const bool mingle = !lists_keys && (has_adjacent_heads() || has_small_pages());
    return mingle ? ceil_div(kv_heads, ceil_div(kv_heads, 32)) : 1;
  }
};

// Lets tasks that share sums add to them in a fixed order. Each says up to which key it has
// finished, and waits for those that started before it.
struct Turn {
  using Progress = std::atomic<int64_t>;
  static constexpr int64_t kDone = INT64_MAX;

  Progress* own;
  const Progress* const* earlier;  // ends with a null

  // False if the call was interrupted.
  bool wait_for(int64_t key, StopCheck& stop_check) const {
    for (auto other = earlier; *other; ++other)
      while ((*other)->load(std::memory_order_acquire) < key) {
        if (stop_check.stopped()) return false;
        std::this_thread::yield();
      }
    return true;
  }
  void pass(int64_t key) const { own->store(key, std::memory_order_release); }
};

// Some rows of one KV head. Rows run through the group's query heads before the next query, so
// those that are computed together have nearly the same keys in sight.
struct Task {
  int64_t sequence, kv_head;
  int heads;            // `decode` may get the same rows of several KV heads, from `kv_head` on
  int64_t first_query;  // of the sequence
  // The group's query heads that it has: all, or only one if the block mask differs between them.
  uint32_t lowest_member, members;
  uint32_t first_member;  // among those, of the first row
  int rows;
  int64_t first_key, stop_key;
  // A task on listed keys has one query, which sees all of these. They rise, and `first_key` and
  // `stop_key` then count along them.
  const int64_t* listed;
  KeyParts parts;
  int64_t first_part = 0, stop_part = 1;  // Only `decode` may have several.
  // Null if the task has all the parts. Otherwise it leaves `partial_floats` here for each of its
  // rows, and each part's `part_stride` after the last part's.
  float* partial;
  int64_t part_stride;
  Turn turn;
  ModSums* mod_sums;  // for the vjp, if wanted

  KeyRange keys_of_parts() const { return {parts.start_of(first_part), parts.start_of(stop_part)}; }
  int64_t last_query() const { return first_query + (first_member + rows - 1) / members; }
};

// A row's softmax over some keys: its maximum score, its sum, then the weighted sum of values.
constexpr int64_t partial_floats(int64_t value_dim) { return 2 + value_dim; }

struct Kernel {
  size_t (*scratch_floats)(const Problem&, int heads, int rows);
  void (*run)(const Problem&, const Task&, float* scratch, StopCheck&);
  bool (*takes)(const Problem&) = nullptr;  // in a build that has a `general` one
};

struct Build {
  int decode_rows;  // up to this many rows a head, `decode` is the faster kernel
  int block_rows;   // `prefill` works on this many rows at a time
  Kernel decode, prefill, jvp, vjp, mass;
  // Joins `count` partial results, of which the task has left the first.
  void (*merge)(const Problem&, const Task&, int64_t count);
  // If this build has only a few kernels, and those only for some problems: the one for the rest.
  const Build* general = nullptr;

  Build for_problem(const Problem& p) const {
    if (!general) return *this;
    if (p.is_invariant) return *general;  // Which calls the others take follows their strides.
    Build joined = *general;
    for (Kernel Build::* kernel : {&Build::decode, &Build::prefill, &Build::vjp})
      if ((this->*kernel).takes(p)) joined.*kernel = this->*kernel;
    return joined;
  }
};

// Whether this processor has AVX512-VNNI, or Arm's SDOT.
bool has_integer_dot();

// Each returns false if `interrupted` stopped it. The derivatives leave padding rows untouched.
bool attend(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attend_jvp(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attend_vjp(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attention_mass(const Problem&, const Build&, int threads, InterruptCheck interrupted);

}  // namespace anyattn
