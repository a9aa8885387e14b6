// Cuts the ops that carry a state into tasks. No result's bits depend on the cut.
#include "problems.h"

namespace anyattn {
namespace {

using Sequences = std::vector<StatefulSequence>;

// Moving a sequence's state costs about as much as 8 of its tokens.
int threads_for(const Sequences& sequences, double work_per_token, int threads) {
  double tokens = 0;
  for (const StatefulSequence& each : sequences) tokens += each.length + 8;
  return static_cast<int>(std::clamp<double>(tokens * work_per_token / kWorkPerThread, 1, threads));
}

int threads_for(const Delta& p, int threads) {
  return threads_for(p.sequences, 3.0 * p.heads * p.key_dim * p.value_dim, threads);
}

int threads_for(const CausalConv& p, int threads) {
  return threads_for(p.sequences, 2.0 * p.channels * p.width, threads);
}

// So that the threads finish together.
Sequences longest_first(Sequences sequences) {
  std::stable_sort(sequences.begin(), sequences.end(),
                   [](const auto& a, const auto& b) { return a.length > b.length; });
  return sequences;
}

}  // namespace

bool delta_rule(const Delta& p, const RecurrentBuild& build, int threads,
                InterruptCheck interrupted) {
  if (p.sequences.empty()) return true;
  threads = threads_for(p, threads);
  const Sequences sequences = longest_first(p.sequences);
  // Each part of a head prepares its chunks again, so heads are cut only to use idle threads.
  const int64_t heads = sequences.size() * p.heads, cuts = std::max<int64_t>(1, threads / heads);
  const int64_t columns =
      std::min(p.value_dim, round_up(ceil_div(p.value_dim, cuts), Delta::kColumnsTogether));
  const int64_t parts = ceil_div(p.value_dim, columns), count = heads * parts;
  const Memory memory(std::min<int64_t>(threads, count), build.delta_floats(p, columns));
  // In decode, a thread takes neighbouring heads, and fetches the next one's state ahead of time.
  const int64_t each = sequences[0].length > 1 ? 1 : ceil_div(count, 2 * threads);
  const auto run_task = [&](int64_t run, int worker, StopCheck& stop_check) {
    for (int64_t index = run * each; index < std::min(count, (run + 1) * each); ++index) {
      const int64_t head = index / parts, first = index % parts * columns;
      const DeltaTask task{sequences[head / p.heads], head % p.heads, first,
                           std::min(columns, p.value_dim - first)};
      build.delta(p, task, memory.scratch(worker), stop_check);
    }
  };
  return parallel_for(ceil_div(count, each), threads, std::cref(run_task), interrupted);
}

bool delta_rule_vjp(const Delta& p, const RecurrentBuild& build, int threads,
                    InterruptCheck interrupted) {
  // For all the threads' states. A sequence whose states don't fit is walked once more.
  constexpr int64_t kStateFloats = 6 << 20;
  if (p.sequences.empty()) return true;
  const Sequences sequences = longest_first(p.sequences);
  const int64_t count = sequences.size() * p.key_heads;
  threads = static_cast<int>(std::min<int64_t>(threads_for(p, threads), count));
  const int64_t chunks = std::max<int64_t>(1, ceil_div(sequences[0].length, Delta::kChunk));
  const int64_t fitting = kStateFloats / threads / (p.key_dim * round_up(p.value_dim, 64));
  const int64_t each = std::min(chunks, std::max<int64_t>(fitting, std::sqrt(chunks)));
  const DeltaSpans spans{each, ceil_div(chunks, each)};
  const Memory memory(threads, build.delta_vjp_floats(p, spans));
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    build.delta_vjp(p, spans, sequences[index / p.key_heads], index % p.key_heads,
                    memory.scratch(worker), stop_check);
  };
  return parallel_for(count, threads, std::cref(run_task), interrupted);
}

bool causal_conv(const CausalConv& p, const RecurrentBuild& build, int threads,
                 InterruptCheck interrupted) {
  constexpr int64_t kTaskTokens = 256;
  if (p.sequences.empty()) return true;
  std::vector<TokenRun> runs;
  std::vector<size_t> bounds{0};  // of each task's runs
  int64_t tokens = 0;
  for (const StatefulSequence& sequence : p.sequences) {
    for (int64_t first = 0; first == 0 || first < sequence.length; first += kTaskTokens) {
      runs.push_back({&sequence, first, std::min(sequence.length, first + kTaskTokens)});
      tokens += runs.back().stop - first + p.width;
      if (tokens >= kTaskTokens) bounds.push_back(runs.size()), tokens = 0;
    }
  }
  if (tokens) bounds.push_back(runs.size());
  const int64_t strips = ceil_div(p.channels, p.kStrip), count = strips * (bounds.size() - 1);
  threads = static_cast<int>(std::min<int64_t>(threads_for(p, threads), count));
  const Memory memory(threads, build.conv_floats(p));
  const auto run_task = [&](int64_t index, int worker, StopCheck&) {
    build.conv(p, index % strips * p.kStrip, runs.data() + bounds[index / strips],
               runs.data() + bounds[index / strips + 1], memory.scratch(worker));
  };
  return parallel_for(count, threads, std::cref(run_task), interrupted);
}

bool causal_conv_vjp(const CausalConv& p, const RecurrentBuild& build, int threads,
                     InterruptCheck interrupted) {
  const int64_t count = ceil_div(p.channels, p.kVjpStrip);
  threads = static_cast<int>(std::min<int64_t>(threads_for(p, threads), count));
  const Memory memory(threads, build.conv_vjp_floats(p));
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    build.conv_vjp(p, index * p.kVjpStrip, memory.scratch(worker), stop_check);
  };
  return parallel_for(count, threads, std::cref(run_task), interrupted);
}

}  // namespace anyattn
