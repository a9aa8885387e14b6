// The ops that carry a state, as the kernels see them, and the interface of one build.
#pragma once

#include "../linked.h"
#include "../scratch.h"
#include "../vectors/target.h"
#include "../views.h"

namespace anyattn {

// Where a sequence's tokens lie, and its entries of the first and last states. -1 stands for zeros
// in `read`, and for no entry in `write`.
struct StatefulSequence {
  int64_t line, start, length, read, write;
};

// The gated delta rule. Views are [B, heads, T, width], and states [entries, Hv, Dk, Dv]. The rows
// of whatever is written are packed.
struct Delta {
  static constexpr int64_t kChunk = 16, kColumnsTogether = 64;
  std::vector<StatefulSequence> sequences;
  int64_t key_heads, heads, key_dim, value_dim;
  float scale;
  bool normalize, per_channel;
  bool is_invariant;  // Each token is then a chunk of its own, as in decode.
  View q, k, v, g, beta, state;
  View out, last_state;                                     // of the forward pass
  View d_out, d_last_state, dq, dk, dv, dg, dbeta, dstate;  // of the vjp

  int64_t group() const { return heads / key_heads; }
};

// Some columns of one value head. No column's results depend on another's.
struct DeltaTask {
  StatefulSequence sequence;
  int64_t head, first_column, columns;
};

// The vjp keeps the state before each chunk of one span, and before each span of a sequence.
struct DeltaSpans {
  int64_t chunks_each, most;
};

// The causal convolution. Views are [1, B, T, C], states [1, entries, W - 1, C], the weight
// [1, 1, C, W] and the bias [1, 1, 1, C]. The rows of whatever is written are packed.
struct CausalConv {
  static constexpr int64_t kStrip = 512, kVjpStrip = 256;  // The channels of a task.
  std::vector<StatefulSequence> sequences;
  int64_t channels, width;
  bool silu;
  View x, weight, bias, state;
  View out, last_state;                                  // of the forward pass
  View d_out, d_last_state, dx, dweight, dbias, dstate;  // of the vjp
};

// The tokens of one sequence from `first` up to `stop`.
struct TokenRun {
  const StatefulSequence* sequence;
  int64_t first, stop;
};

struct RecurrentBuild {
  size_t (*delta_floats)(const Delta&, int64_t columns);
  void (*delta)(const Delta&, const DeltaTask&, float* scratch, StopCheck&);
  size_t (*delta_vjp_floats)(const Delta&, DeltaSpans);
  void (*delta_vjp)(const Delta&, DeltaSpans, const StatefulSequence&, int64_t key_head,
                    float* scratch, StopCheck&);
  size_t (*conv_floats)(const CausalConv&);
  void (*conv)(const CausalConv&, int64_t first_channel, const TokenRun* first,
               const TokenRun* stop, float* scratch);
  size_t (*conv_vjp_floats)(const CausalConv&);
  void (*conv_vjp)(const CausalConv&, int64_t first_channel, float* scratch, StopCheck&);
};

// Each returns false if `interrupted` stopped it.
bool delta_rule(const Delta&, const RecurrentBuild&, int threads, InterruptCheck interrupted);
bool delta_rule_vjp(const Delta&, const RecurrentBuild&, int threads, InterruptCheck interrupted);
bool causal_conv(const CausalConv&, const RecurrentBuild&, int threads, InterruptCheck interrupted);
bool causal_conv_vjp(const CausalConv&, const RecurrentBuild&, int threads,
                     InterruptCheck interrupted);

}  // namespace anyattn
