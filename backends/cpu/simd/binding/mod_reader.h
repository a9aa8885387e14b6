// Reads a call's mods from Python, and checks that no step can reach outside its registers.
#pragma once

#include "../mod_program.h"
#include "arguments.h"

namespace anyattn {

class ModReader {
 public:
  ModReader(Arguments& arguments, Buffers& buffers) : a_(arguments), buffers_(buffers) {}

  ModProgram read(int64_t sequences, bool takes_sums, bool takes_tangents) {
    m_.is_given = true;
    m_.steps = table<ModStep>("mod_steps", kAny);
    m_.lines = table<ModProgram::Line>("mod_lines", sequences);
    m_.numbers = table<int32_t>("mod_numbers", kAny);
    read_sizes();
    for (int stage = 0; stage < kModStages; ++stage) check_stage(stage);
    int64_t floats = kAny, integers = kAny;
    m_.floats = line("mod_floats", 4, floats), m_.integers = line("mod_integers", 4, integers);
    m_.float_count = floats, m_.integer_count = integers;
    if (takes_tangents && a_.has("mod_tangents")) m_.tangents = line("mod_tangents", 4, floats);
    if (takes_sums && a_.has("mod_sums")) m_.sums = line("mod_sums", 8, floats, kWritable);
    return std::move(m_);
  }

 private:
  static constexpr int kMaxRegisters = 1 << 16;

  template <class T>
  std::vector<T> table(const char* name, int64_t count) {
    const Py_buffer& x =
        buffers_.get(name, a_.object(name), 4, {count, sizeof(T) / 4}, false, PyBUF_C_CONTIGUOUS);
    require(x.shape[0] < kMaxDim, name, "is too long");
    std::vector<T> entries(x.shape[0]);
    if (x.len) std::memcpy(entries.data(), x.buf, x.len);
    return entries;
  }

  char* line(const char* name, int bytes, int64_t& count, int flags = PyBUF_C_CONTIGUOUS) {
    const Py_buffer& x = buffers_.get(name, a_.object(name), bytes, {count}, false, flags);
    count = x.shape[0];
    require(count > 0 && count < kMaxDim, name, "is empty or too long");
    return static_cast<char*>(x.buf);
  }

  void read_sizes() {
    const auto sizes = table<int32_t>("mod_sizes", kModStages + 2 * kModBanks);
    std::copy_n(sizes.begin(), kModStages, m_.stage_starts + 1);
    std::copy_n(sizes.begin() + kModStages, kModBanks, m_.registers);
    std::copy_n(sizes.begin() + kModStages + kModBanks, kModBanks, m_.shared);
    bool are_right = std::is_sorted(m_.stage_starts, std::end(m_.stage_starts)) &&
                     static_cast<size_t>(m_.stage_starts[kModStages]) == m_.steps.size();
    for (int bank = 0; bank < kModBanks; ++bank)
      are_right &= kModInputs[bank] <= m_.shared[bank] && m_.shared[bank] <= m_.registers[bank] &&
                   m_.registers[bank] < kMaxRegisters;
    require(are_right && m_.shared[kUniform] > 0, "mod_sizes", "is out of range");
  }

  void check_stage(int stage) {
    const int bank = std::min<int>(stage, kByPair), stop = m_.stage_starts[stage + 1];
    int& first_output = m_.output_starts[stage] = stop;
    while (first_output > m_.stage_starts[stage] && m_.steps[first_output - 1].op == ModOp::kOutput)
      --first_output;
    const auto is_readable = [&](ModRegister x) {
      const bool is_own = x.bank() == bank;
      return x.bits >= 0 && (is_own || x.bank() == kUniform || bank == kByPair) &&
             x.index() < (is_own ? m_.registers : m_.shared)[x.bank()];
    };
    for (int n = m_.stage_starts[stage]; n < stop; ++n) {
      const ModStep& step = m_.steps[n];
      const bool has_literal = step.op <= ModOp::kNumber;
      bool is_right = std::all_of(step.from + has_literal, step.from + 3, is_readable);
      if (step.op == ModOp::kNumber)
        is_right &= static_cast<uint32_t>(step.from[0].bits) < m_.numbers.size();
      if (n < first_output)
        is_right &= step.op >= ModOp::kImmediate && step.op < ModOp::kOutput &&
                    is_readable(step.to) && step.to.bank() == bank &&
                    step.to.index() >= kModInputs[bank];
      require(is_right, "mod_steps", "has a step that is out of range");
    }
    const int outputs = m_.outputs(stage), masks = stage < kMask ? 0 : m_.outputs(kMask) > 0;
    require(stage == kSlopes ? outputs % 2 : outputs == (stage < kScore ? masks : 1), "mod_steps",
            "has the wrong number of outputs");
  }

  Arguments& a_;
  Buffers& buffers_;
  ModProgram m_{};
};

}  // namespace anyattn
