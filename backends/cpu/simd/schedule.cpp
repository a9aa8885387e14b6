// Cuts attention into tasks, and runs them on the thread pool.
#include "attention_schedule.h"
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
        if (p.lse) std::memcpy(p.lse.at(line, head, i), &minus_infinity, sizeof(float));
      }
  }
}

Memory memory_for(const AttentionSchedule& schedule) {
  return Memory(std::min<int64_t>(schedule.threads(), schedule.tasks()), schedule.scratch_floats(),
                schedule.all_partial_floats());
}

bool run_tasks(const Problem& p, const AttentionSchedule& schedule, const Memory& memory,
               const InterruptCheck& interrupted) {
  const auto run_task = [&](int64_t index, int worker, StopCheck& stop_check) {
    const Cut& cut = schedule.cut_of(index);
    const Task task = schedule.task(cut, index - cut.first_task, memory.extra());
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

// For tasks that add to sums of their head's keys. Each waits only for one that started before it.
bool run_in_turns(const Problem& p, const AttentionSchedule& schedule,
                  const InterruptCheck& interrupted) {
  const Memory memory = memory_for(schedule);
  const std::vector<int64_t> order = heads_interleaved(schedule);
  std::vector<std::atomic<int64_t>> finished(schedule.tasks());
  const auto run_task = [&](int64_t place, int worker, StopCheck& stop_check) {
    const int64_t index = order[place];
    const Cut& cut = schedule.cut_of(index);
    Task task = schedule.task(cut, index - cut.first_task);
    const bool is_first = (index - cut.first_task) % cut.chunks == 0;
    task.turn = {is_first ? nullptr : &finished[index - 1], &finished[index]};
    cut.kernel->run(p, task, memory.scratch(worker), stop_check);
    // Later tasks have earlier rows, so none reaches past this one's keys.
    task.turn.wait_for(task.stop_key, stop_check);
    task.turn.pass(task.stop_key);
  };
  return parallel_for(schedule.tasks(), schedule.threads(), std::cref(run_task), interrupted);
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
      build.merge(p, schedule.task(cut, index, memory.extra()), cut.splits,
                  schedule.partial_floats_of(cut));
  write_padding(p);
  return true;
}

bool attend_jvp(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  const AttentionSchedule schedule(p, build, threads, build.jvp, derivative_row_floats(p));
  return run_tasks(p, schedule, memory_for(schedule), interrupted);
}

bool attend_vjp(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  return run_in_turns(p, {p, build, threads, build.vjp, derivative_row_floats(p)}, interrupted);
}

bool attention_mass(const Problem& p, const Build& build, int threads, InterruptCheck interrupted) {
  return run_in_turns(p, {p, build, threads, build.mass, 2 * p.head_dim + 1}, interrupted);
}

}  // namespace anyattn
