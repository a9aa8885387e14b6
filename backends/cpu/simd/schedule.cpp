// Cuts attention into tasks, and runs them on the thread pool.
#include "attention_schedule.h"
#include "key_lists.h"
#include "problem.h"
#include "scratch.h"

namespace anyattn {
namespace {

// Queries that belong to no sequence give 0, with an lse of -inf.
void write_padding(const Problem& p) {
  const float minus_infinity = -INFINITY;
  for (int64_t line = 0; line < p.batch; ++line) {
    int64_t used = 0;
    if (!p.sequences.empty()) {
      const Sequence& last = p.is_packed ? p.sequences.back() : p.sequences[line];
      used = last.query_start + last.queries;
    }
    for (int64_t i = used; i < p.queries; ++i)
      for (int64_t head = 0; head < p.kv_heads * p.group; ++head) {
        std::memset(p.out.at(line, head, i), 0, p.value_dim * item_size(p.out.dtype));
        for (int side = 0; p.lse && side <= p.wants_max; ++side)
          std::memcpy(p.lse.at(line, head, i, side), &minus_infinity, sizeof(float));
      }
  }
}

Memory memory_for(const AttentionSchedule& schedule) {
  return Memory(schedule.workers(), schedule.scratch_floats(), schedule.all_partial_floats());
}

bool run_tasks(const Problem& p, const AttentionSchedule& schedule, const Memory& memory,
               const InterruptCheck& interrupted) {
  const KeyLists lists(p, schedule.workers());
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    const Cut& cut = schedule.cut_of(index);
    Task task = schedule.task(cut, index - cut.first_task, memory.extra());
    if (p.lists_keys) lists.narrow(task, worker);
    cut.kernel->run(p, task, memory.scratch(worker), stop_check);
  };
  return parallel_for(schedule.tasks(), schedule.threads(), std::cref(run_task), interrupted);
}

// An order in which tasks that start together belong to different heads, as far as there are heads
// enough. A head's own tasks keep their order.
std::vector<int64_t> heads_interleaved(const AttentionSchedule& schedule) {
  std::vector<int64_t> order;
  order.reserve(schedule.tasks());
  std::vector<std::pair<int64_t, int64_t>> heads;  // each one's next task, and where its tasks stop
  for (int64_t next = 0; next < schedule.tasks() || !heads.empty();) {
    while (next < schedule.tasks() && heads.size() < static_cast<size_t>(schedule.threads())) {
      heads.emplace_back(next, next + schedule.cut_of(next).chunks);
      next = heads.back().second;
    }
    for (auto& head : heads) order.push_back(head.first++);
    const auto is_done = [](const auto& head) { return head.first == head.second; };
    heads.erase(std::remove_if(heads.begin(), heads.end(), is_done), heads.end());
  }
  return order;
}

// Whether two tasks may add to the same sum: of a key, or of an entry of the bias's gradient.
bool share_sums(const Problem& p, const Task& a, const Task& b) {
  const bool same_sequence = a.sequence == b.sequence, same_head = a.kv_head == b.kv_head;
  const bool same_keys = a.first_key < b.stop_key && b.first_key < a.stop_key;
  if (same_sequence && same_head && same_keys) return true;
  const bool same_queries = a.first_query <= b.last_query() && b.first_query <= a.last_query();
  const int64_t* strides = p.d_bias.strides;
  return p.d_bias && (same_sequence || !strides[0]) && (same_head || !strides[1]) &&
         (same_queries || !strides[2]) && (same_keys || !strides[3]);
}

// For tasks that share sums. Each waits only for some that started before it.
bool run_in_turns(const Problem& p, const AttentionSchedule& schedule,
                  const InterruptCheck& interrupted) {
  const Memory memory = memory_for(schedule);
  const KeyLists key_lists(p, schedule.workers());
  const std::vector<int64_t> order = heads_interleaved(schedule);
  const auto task_at = [&](int64_t place) {
    const Cut& cut = schedule.cut_of(order[place]);
    return schedule.task(cut, order[place] - cut.first_task);
  };
  // Each worker has one unfinished task at most, so a list of them fits in this many entries.
  const int64_t workers = schedule.workers();
  std::vector<const Turn::Progress*> lists(workers * workers);
  std::vector<Turn::Progress> progress(schedule.tasks());
  std::vector<int64_t> first_unfinished(workers);  // as each worker last saw it
  std::vector<ModSums> mod_sums(workers, ModSums(p.mods));
  const auto is_done = [&](int64_t place) { return progress[place].load() == Turn::kDone; };

  const auto run_task = [&](int64_t place, int worker, StopCheck& stop_check) {
    Task task = task_at(place);
    const Turn::Progress **earlier = lists.data() + worker * workers, **end = earlier;
    int64_t& first = first_unfinished[worker];
    while (is_done(first)) ++first;
    for (int64_t other = first; other < place && end < earlier + workers - 1; ++other)
      if (!is_done(other) && share_sums(p, task, task_at(other))) *end++ = &progress[other];
    *end = nullptr;
    task.turn = {&progress[place], earlier};
    task.turn.pass(task.first_key);
    if (p.lists_keys) key_lists.narrow(task, worker);
    if (p.mods.sums) task.mod_sums = &mod_sums[worker];
    schedule.cut_of(order[place]).kernel->run(p, task, memory.scratch(worker), stop_check);
    if (task.mod_sums) {  // Any two tasks may share these.
      const Turn::Progress* previous[] = {place ? &progress[place - 1] : nullptr, nullptr};
      task.turn.pass(Turn::kDone - 1);
      if (Turn{nullptr, previous}.wait_for(Turn::kDone, stop_check)) task.mod_sums->hand_over();
    }
    task.turn.pass(Turn::kDone);
  };
  return parallel_for(schedule.tasks(), schedule.threads(), std::cref(run_task), interrupted);
}

// New memory that is read before it is written faults twice, so this is quicker than calloc.
bool clear(char* memory, int64_t bytes, int threads, const InterruptCheck& interrupted) {
  constexpr int64_t kPiece = 2 << 20;  // a huge page
  const auto clear_piece = [&](int64_t index, int, StopCheck&) {
    std::memset(memory + index * kPiece, 0, std::min(kPiece, bytes - index * kPiece));
  };
  return parallel_for(ceil_div(bytes, kPiece), threads, std::cref(clear_piece), interrupted);
}

int64_t derivative_row_floats(const Problem& p) { return 3 * p.head_dim + 2 * p.value_dim + 1; }

bool is_empty(const Problem& p) { return p.batch == 0 || p.group == 0 || p.queries == 0; }

}  // namespace

bool attend(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  if (is_empty(p)) return true;
  const AttentionSchedule schedule(p, build, threads);
  const Memory memory = memory_for(schedule);
  if (!run_tasks(p, schedule, memory, interrupted)) return false;

  for (const Cut& cut : schedule.cuts())
    for (int64_t index = 0; cut.splits > 1 && index < cut.tasks(); index += cut.splits)
      build.merge(p, schedule.task(cut, index, memory.extra()), cut.part_count);
  write_padding(p);
  return true;
}

bool attend_jvp(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  const AttentionSchedule schedule(p, build, threads, build.jvp, derivative_row_floats(p));
  return run_tasks(p, schedule, memory_for(schedule), interrupted);
}

bool attend_vjp(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  for (const auto& [memory, bytes] : p.fresh_sums)
    if (!clear(memory, bytes, threads, interrupted)) return false;
  return run_in_turns(p, {p, build, threads, build.vjp, derivative_row_floats(p)}, interrupted);
}

bool attention_mass(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  return run_in_turns(p, {p, build, threads, build.mass, 2 * p.head_dim + 1}, interrupted);
}

}  // namespace anyattn
