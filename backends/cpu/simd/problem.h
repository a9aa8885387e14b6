// A call as the kernels see it, and the interface of one instruction set's build.
#pragma once

// The standard headers come here, ahead of any target pragma, so that no inline function of the
// standard library is compiled with instructions that the machine may lack.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

#include "threads/thread_pool.h"

namespace anyattn {

// Keys in a tile. One uint64_t says which of them a query sees.
constexpr int kTileKeys = 64;
// Further than any key is from any query, yet safe to add to a position.
constexpr int64_t kUnbounded = int64_t{1} << 56;

constexpr float kCoarseLse = 256;  // `COARSE_LSE` in calls.py

enum class Dtype { kFloat32, kFloat16, kBFloat16, kInt8, kFloat8, kFloat64, kBool };
constexpr std::string_view kDtypeNames[] = {"float32", "float16", "bfloat16",
                                            "int8",    "fp8",     "float64"};
constexpr bool is_code(Dtype dtype) { return dtype == Dtype::kInt8 || dtype == Dtype::kFloat8; }

constexpr int item_size(Dtype dtype) {
  constexpr int sizes[] = {4, 2, 2, 1, 1, 8, 1};
  return sizes[static_cast<int>(dtype)];
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Four axes with strides in bytes, 0 where an axis broadcasts. Nothing need be aligned.
struct View {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t strides[4] = {};

  explicit operator bool() const { return data != nullptr; }
  char* at(int64_t a, int64_t b, int64_t c, int64_t d = 0) const {
    return data + a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3];
  }
};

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

// A linear layer. x has its rows along three axes, the other views use their last axes, and the
// weight's rows are packed.
struct Linear {
  static constexpr int64_t kFewRows = 16, kTaskOutputs = 64;  // for the kernel in linear.h
  int64_t rows, inputs, outputs;
  View x, weight, bias, y;
  int64_t x_shape[4];

  const char* x_row(int64_t row) const {
    const int64_t outer = row / x_shape[2];
    return x.at(outer / x_shape[1], outer % x_shape[1], row % x_shape[2]);
  }
  int64_t padded_inputs() const { return round_up(inputs, 16); }
};

// A block of y, where x has more than a few rows.
struct LinearTask {
  static constexpr int64_t kMaxRows = 256, kMaxOutputs = 384;
  int64_t first_row, rows, first_output, outputs;
  int64_t most_rows;  // of any task of the call
};

// An op along the last axis of x. `first` and `second` are a norm's weight and bias, or rope's
// cosines and sines, in float32.
struct RowOp {
  enum Kind { kSilu, kRmsNorm, kLayerNorm, kRope } kind;
  int64_t shape[4];
  float eps;
  View x, first, second, y;
};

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
  // Converts x to rows of `padded_inputs` floats; and from those, computes one task's outputs.
  void (*widen_rows)(const Linear&, float* x);
  void (*linear)(const Linear&, const float* x, int64_t first_output);
  size_t (*linear_scratch_floats)(const Linear&, const LinearTask&);
  void (*linear_block)(const Linear&, const LinearTask&, float* scratch, StopCheck&);
  void (*rows)(const RowOp&, int64_t first, int64_t stop);
};

// Each returns false if `interrupted` stopped it. The derivatives leave padding rows untouched.
bool attend(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attend_jvp(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attend_vjp(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool attention_mass(const Problem&, const Build&, int threads, InterruptCheck interrupted);
bool map_rows(const RowOp&, const Build&, int threads, InterruptCheck interrupted);
bool linear(const Linear&, const Build&, int threads, InterruptCheck interrupted);

}  // namespace anyattn
