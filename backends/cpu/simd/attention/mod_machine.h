// Interprets a user's mods, a step at a time over a line of vectors, so that choosing the op costs
// little. What varies only by row is computed once for a task, and by key once for a tile.
//
// A line runs along a tile's keys. In the kernels for many rows, each vector has one key and kLanes
// rows. In `decode` it has one row and kLanes keys. Whichever of the two has no lanes is *spread*:
// each of its values is copied into a whole vector.
class ModMachine {
 public:
  // For a task with this many rows in all.
  ModMachine(const Problem& p, int rows, bool has_rows_in_lanes, Scratch& scratch)
      : p_(p), m_(p.mods), spread_bank_(has_rows_in_lanes ? kByKey : kByRow) {
    if (!m_) return;
    const int64_t floats[] = {kLanes, round_up(rows, kLanes), kTileKeys,
                              has_rows_in_lanes ? kTileKeys * kLanes : kTileKeys};
    for (int bank = 0; bank < kModBanks; ++bank)
      banks_[bank] = scratch.take(m_.registers[bank] * (sizes_[bank] = floats[bank]));
    spread_ = scratch.take(m_.shared[spread_bank_] * sizes_[spread_bank_] * kLanes);
  }

  // The rows are those of the task's first head, then of its second, and so on.
  void start_task(const Task& task) {
    line_ = m_.lines[task.sequence];
    int count = 0;
    for (Task head = task; head.kv_head < task.kv_head + task.heads; ++head.kv_head) {
      Row row(p_, head, 0);
      for (int r = 0; r < task.rows; ++r, ++row, ++count) {
        set_input(kByRow, 0, count, line_.b), set_input(kByRow, 1, count, row.head);
        set_input(kByRow, 2, count, line_.first_i + row.query());
      }
    }
    fill_bank(kUniform, 1);
    fill_bank(kByRow, count);
  }

  void start_tile(const Tile& tile) {
    if (std::exchange(tile_start_, tile.first) == tile.first) return;
    for (int j = 0; j < kTileKeys; ++j)
      set_input(kByKey, 0, j, line_.first_j + tile.position(std::min(j, tile.count - 1)));
    fill_bank(kByKey, kTileKeys);
  }

  bool changes_scores() const {
    return has_met_fault_ || m_.steps[m_.output_starts[kScore]].from[0].bits != kByPair;
  }

  // Runs `kMask` or `kScore` on the vectors from `first` up to `stop`. `row` is the first row, if
  // rows have lanes.
  ModLine run(ModStage stage, int row, int first, int stop, ModLine scores = {}) {
    row_ = row, scores_ = scores.data ? scores : ModLine{banks_[kUniform], 0};
    if (!has_met_fault_) run_steps(stage, first, stop);
    if (has_met_fault_) run_steps(stage + 1, first, stop);
    return output(stage + has_met_fault_, 0);
  }

  // Gives the slope of the score, and calls f(places, factors) for each float that it loads.
  template <class F>
  ModLine run_slopes(int row, int first, int stop, ModLine scores, F f) {
    row_ = row, scores_ = scores;
    run_steps(kSlopes, first, stop);
    for (int n = 1; n < m_.outputs(kSlopes); n += 2) f(output(kSlopes, n), output(kSlopes, n + 1));
    return output(kSlopes, 0);
  }

 private:
  float* home_of(int bank, int index) const { return banks_[bank] + index * sizes_[bank]; }

  void set_input(int bank, int index, int n, int64_t value) {
    const auto bits = static_cast<uint32_t>(value);
    std::memcpy(home_of(bank, index) + n, &bits, sizeof bits);
  }

  // Spare lanes repeat the last entry, so that they meet no fault of their own.
  void fill_bank(ModBank bank, int count) {
    const int vectors = static_cast<int>(ceil_div(count, kLanes));
    for (int input = 0; input < kModInputs[bank]; ++input)
      for (int n = count; n < vectors * kLanes; ++n)
        set_input(bank, input, n, load<int32_t>(home_of(bank, input) + count - 1));
    run_steps(bank, 0, vectors);
    for (int index = 0; bank == spread_bank_ && index < m_.shared[bank]; ++index)
      for (int n = 0; n < count; ++n)
        store(spread_ + (index * sizes_[bank] + n) * kLanes,
              (Vec)all_lanes(load<int32_t>(home_of(bank, index) + n)));
  }

  ANYATTN_INLINE ModLine line_of(ModRegister x, int stage) const {
    const ModBank bank = x.bank();
    float* const home = home_of(bank, x.index());
    if (bank == kUniform) return {home, 0};
    if (stage < kByPair || bank == kByPair)
      return x.bits == kByPair ? scores_ : ModLine{home, kLanes};
    if (bank != spread_bank_)
      return bank == kByRow ? ModLine{home + row_, 0} : ModLine{home, kLanes};
    float* const spread = spread_ + x.index() * sizes_[bank] * kLanes;
    return bank == kByRow ? ModLine{spread + row_ * kLanes, 0} : ModLine{spread, kLanes};
  }

  ModLine output(int stage, int n) const {
    return line_of(m_.steps[m_.output_starts[stage] + n].from[0], stage);
  }

  __attribute__((noinline)) void run_steps(int stage, int first, int stop) {
    for (int n = m_.stage_starts[stage]; n < m_.output_starts[stage]; ++n) {
      const ModStep& step = m_.steps[n];
      const ModLine a = line_of(step.from[step.op <= ModOp::kNumber], stage);
      has_met_fault_ |=
          run_mod_step(m_, step, line_of(step.to, stage), a, line_of(step.from[1], stage),
                       line_of(step.from[2], stage), first, stop);
    }
  }

  const Problem& p_;
  const ModProgram& m_;
  const ModBank spread_bank_;
  float *banks_[kModBanks] = {}, *spread_ = nullptr;
  int64_t sizes_[kModBanks] = {};  // of a register, in floats
  ModProgram::Line line_ = {};
  int64_t tile_start_ = -1;
  int row_ = 0;
  ModLine scores_ = {};
  bool has_met_fault_ = false;
};
