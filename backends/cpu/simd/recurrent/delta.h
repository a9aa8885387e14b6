// The gated delta rule's forward pass, for any number of tokens.

class DeltaForward {
 public:
  DeltaForward(const Delta& p, int64_t columns, Scratch& scratch)
      : p_(p),
        chunk_(p, columns, scratch),
        values_(Matrix::in(scratch, kChunk, chunk_.padded_columns)),
        own_state_(Matrix::in(scratch, p.key_dim, chunk_.padded_columns)) {}

  void run(const DeltaTask& task, StopCheck& stop_check) {
    const auto [line, start, length, read, write] = task.sequence;
    const int64_t head = task.head, column = task.first_column;
    if (length == 0 && write < 0) return;
    Matrix state = length ? place_of(p_.state, read, task) : own_state_;
    const Matrix last = length ? place_of(p_.last_state, write, task) : own_state_;
    if (state.data == own_state_.data) chunk_.read_state(p_.state, read, head, column, state);
    const int64_t each = p_.is_invariant ? 1 : kChunk;
    for (int64_t token = start, stop = start + length; token < stop; token += each) {
      if (stop_check.stopped()) return;
      const int count = static_cast<int>(std::min(each, stop - token));
      chunk_.prepare(line, head, token, count, kChunk);
      chunk_.read_values(p_.v, p_.v.at(line, head, token, column), values_);
      chunk_.solve<true>(state, values_);
      for (int t = 0; t < count; ++t)
        write_row(chunk_.read[count + t], task.columns, p_.out,
                  p_.out.at(line, head, token + t, column), kChunk);
      if (length == 1 && is_in_a_pool(last))
        return chunk_.advance_past_cache(state, last, p_.state.strides[1]);
      const Matrix next = token + count == stop ? last : own_state_;
      chunk_.advance(std::exchange(state, next), next);
    }
    if (state.data == own_state_.data && write >= 0)
      chunk_.write_state(state, p_.last_state, write, head, column);
  }

 private:
  // A cache's state is next read after all the model's weights, which would have evicted it.
  bool is_in_a_pool(Matrix last) const {
    const bool is_aligned = (reinterpret_cast<uintptr_t>(last.data) | last.pitch * 4) % 16 == 0;
    return p_.state.data == p_.last_state.data && last.data != own_state_.data && is_aligned;
  }

  // The caller's entry itself if its rows are whole vectors of floats, so that decode copies
  // nothing.
  Matrix place_of(const View& view, int64_t entry, const DeltaTask& task) const {
    if (entry < 0 || view.strides[3] != 4 || task.columns != chunk_.padded_columns)
      return own_state_;
    char* const first = view.at(entry, task.head, 0, task.first_column);
    if ((reinterpret_cast<uintptr_t>(first) | view.strides[2]) % 4) return own_state_;
    return {reinterpret_cast<float*>(first), view.strides[2] / 4};
  }

  const Delta& p_;
  Chunk chunk_;
  const Matrix values_, own_state_;
};

inline size_t delta_floats(const Delta& p, int64_t columns) {
  Scratch scratch{};
  DeltaForward(p, columns, scratch);
  return scratch.used;
}

inline void run_delta(const Delta& p, const DeltaTask& task, float* memory, StopCheck& stop_check) {
  Scratch scratch{memory};
  DeltaForward(p, task.columns, scratch).run(task, stop_check);
}
