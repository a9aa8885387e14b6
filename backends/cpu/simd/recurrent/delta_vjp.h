// The gated delta rule's vjp. It walks a span's chunks forward to find their states, and then back.
// A task has all the value heads of one key head, since they share dq and dk.

class DeltaBackward {
 public:
  DeltaBackward(const Delta& p, DeltaSpans spans, Scratch& scratch)
      : p_(p),
        spans_(spans),
        span_tokens_(spans.chunks_each * kChunk),
        chunk_(p, p.value_dim, scratch),
        keys_(chunk_.keys),
        columns_(chunk_.padded_columns),
        span_states_(Matrix::in(scratch, p.group() * spans.most * p.key_dim, columns_)),
        chunk_states_(Matrix::in(scratch, spans.chunks_each * p.key_dim, columns_)),
        d_states_(Matrix::in(scratch, p.group() * p.key_dim, columns_)),
        residuals_(Matrix::in(scratch, span_tokens_, columns_)),
        dq_(Matrix::in(scratch, p.group() > 1 ? span_tokens_ : kChunk, keys_)),
        dk_(Matrix::in(scratch, p.group() > 1 ? span_tokens_ : kChunk, keys_)),
        dg_(Matrix::in(scratch, kChunk, keys_)),
        d_read_(Matrix::in(scratch, 2 * kChunk, columns_)),
        d_from_start_(Matrix::in(scratch, 2 * kChunk, keys_)),
        d_until_end_(Matrix::in(scratch, kChunk, keys_)),
        d_pairs_(Matrix::in(scratch, 2 * kChunk, kChunk)),
        by_column_(Matrix::in(scratch, columns_, 2 * kChunk)),
        by_key_(Matrix::in(scratch, keys_, 2 * kChunk)),
        d_decay_(scratch.take(keys_)) {}

  void run(const StatefulSequence& sequence, int64_t key_head, StopCheck& stop_check) {
    sequence_ = sequence;
    // Lanes that no token or key fills are computed with too, and must not hold slow denormals.
    std::fill(d_read_.data, d_decay_ + keys_, 0.f);
    std::fill(chunk_.updates[0], chunk_.updates[kChunk], 0.f);
    const int64_t spans = ceil_div(sequence.length, span_tokens_), first = key_head * p_.group();
    const int64_t stop = first + p_.group();
    for (head_ = first; head_ < stop; ++head_) {
      chunk_.read_state(p_.state, sequence.read, head_, 0, span_state(0));
      chunk_.read_state(p_.d_last_state, p_.d_last_state ? sequence.write : -1, head_, 0,
                        d_state());
      for (int64_t span = 0; span + 1 < spans; ++span)
        if (!walk(span, false, stop_check)) return;
    }
    for (int64_t span = spans - 1; span >= 0; --span) {
      for (head_ = first; head_ < stop; ++head_) {
        if (!walk(span, true, stop_check)) return;
        for (int64_t index = chunks_in(span) - 1; index >= 0; --index) {
          if (stop_check.stopped()) return;
          go_back(span, index);
        }
      }
    }
    for (head_ = first; head_ < stop; ++head_)
      chunk_.write_state(d_state(), p_.dstate, sequence.write, head_, 0);
  }

 private:
  int64_t member() const { return head_ % p_.group(); }
  Matrix d_state() const { return d_states_.from(member() * p_.key_dim); }
  Matrix span_state(int64_t span) const {
    return span_states_.from((member() * spans_.most + span) * p_.key_dim);
  }
  Matrix state_before(int64_t span, int64_t index) const {
    return index ? chunk_states_.from(index * p_.key_dim) : span_state(span);
  }
  int64_t chunks_in(int64_t span) const {
    return std::min(spans_.chunks_each, ceil_div(sequence_.length - span * span_tokens_, kChunk));
  }

  // Returns the chunk's first token.
  int64_t prepare(int64_t span, int64_t index, int64_t ahead) {
    const int64_t first = span * span_tokens_ + index * kChunk;
    const int count = static_cast<int>(std::min<int64_t>(kChunk, sequence_.length - first));
    chunk_.prepare(sequence_.line, head_, sequence_.start + first, count, ahead);
    return sequence_.start + first;
  }

  // Either keeps each chunk's state and residuals, or finds the next span's state.
  bool walk(int64_t span, bool keeps, StopCheck& stop_check) {
    Matrix state = span_state(span);
    for (int64_t index = 0, chunks = chunks_in(span); index < chunks; ++index) {
      if (stop_check.stopped()) return false;
      const int64_t token = prepare(span, index, kChunk);
      const Matrix residuals = residuals_.from(keeps ? index * kChunk : 0);
      chunk_.read_values(p_.v, p_.v.at(sequence_.line, head_, token), residuals);
      chunk_.solve<false>(state, residuals);
      if (keeps && index + 1 == chunks) break;
      const Matrix next = keeps ? state_before(span, index + 1) : span_state(span + 1);
      chunk_.advance(std::exchange(state, next), next);
    }
    return true;
  }

  void go_back(int64_t span, int64_t index) {
    const int64_t token = prepare(span, index, -kChunk), line = sequence_.line;
    const int count = chunk_.count;
    const Matrix state = state_before(span, index), d_state = this->d_state();
    chunk_.read_values(p_.d_out, p_.d_out.at(line, head_, token), d_read_.from(count));
    product(chunk_.until_end, d_state, count, p_.key_dim, columns_, chunk_.read);
    solve_back(token, residuals_.from(index * kChunk));

    // These sum over the columns, so their tokens lie along the lanes.
    constexpr int kChunkVectors = kChunk / kLanes;
    transpose(d_read_, 2 * kChunk, columns_, by_column_);
    product(state, by_column_, p_.key_dim, p_.value_dim, 2 * kChunk, by_key_);
    transpose(by_key_, keys_, 2 * kChunk, d_from_start_);
    for (int64_t d = 0; d < p_.key_dim; ++d) d_decay_[d] = dot(state[d], d_state[d], p_.value_dim);
    transpose(chunk_.updates, kChunk, columns_, by_column_);
    product<kChunkVectors>(d_state, by_column_, p_.key_dim, p_.value_dim, kChunk, by_key_);
    transpose(by_key_, keys_, kChunk, d_until_end_);
    product<kChunkVectors>(d_read_, by_column_, 2 * count, p_.value_dim, kChunk, d_pairs_);
    decay_and_add(chunk_.decay, d_state, chunk_.from_start, d_read_, p_.key_dim, 2 * count,
                  columns_, d_state);

    const int64_t row = p_.group() > 1 ? index * kChunk : 0;
    const Matrix dq = dq_.from(row), dk = dk_.from(row);
    if (member() == 0) std::fill(dq[0], dq[count], 0.f), std::fill(dk[0], dk[count], 0.f);
    for (int64_t d = 0; d < keys_; d += kLanes) undo_prepare(d, dq, dk);
    for (int t = 0; t < count; ++t) {
      write_gate(dg_[t], p_.dg.at(line, head_, token + t));
      if (member() + 1 < p_.group()) continue;
      const int64_t key_head = head_ / p_.group();
      write_key(p_.q, p_.dq, key_head, token + t, chunk_.q_factors[t], p_.scale, dq[t]);
      write_key(p_.k, p_.dk, key_head, token + t, chunk_.k_factors[t], 1, dk[t]);
    }
  }

  // The reverse of `Chunk::solve`. From what the next state gives U, in `read`, it writes dv and
  // dbeta, and completes `d_read_`. It also works out U again.
  void solve_back(int64_t token, Matrix residuals) {
    const int count = chunk_.count;
    const Matrix d_updates = chunk_.read;
    for (int s = count - 1; s >= 0; --s) {
      const float beta = chunk_.beta[s];
      Vec d_beta = {};
      for (int64_t column = 0; column < columns_; column += kRowVectors * kLanes) {
        Vec by_k[kRowVectors], by_q[kRowVectors];
        UNROLLED_FOR (int n = 0; n < kRowVectors; ++n) {
          by_k[n] = load(d_updates[s] + column + n * kLanes);
          by_q[n] = load(d_read_[count + s] + column + n * kLanes) * chunk_.qk[s][s];
        }
        for (int t = s + 1; t < count; ++t) {
          UNROLLED_FOR (int n = 0; n < kRowVectors; ++n) {
            const int64_t at = column + n * kLanes;
            by_k[n] = fma(splat(chunk_.kk[t][s]), load(d_read_[t] + at), by_k[n]);
            by_q[n] = fma(splat(chunk_.qk[t][s]), load(d_read_[count + t] + at), by_q[n]);
          }
        }
        UNROLLED_FOR (int n = 0; n < kRowVectors; ++n) {
          const int64_t at = column + n * kLanes;
          const Vec d_update = by_k[n] + by_q[n], residual = load(residuals[s] + at);
          d_beta = fma(d_update, residual, d_beta);
          store(chunk_.updates[s] + at, residual * beta);
          store(d_updates[s] + at, d_update * beta), store(d_read_[s] + at, d_update * -beta);
        }
      }
      write_row(d_updates[s], p_.value_dim, p_.dv, p_.dv.at(sequence_.line, head_, token + s),
                -kChunk);
      write_sum(d_beta, p_.dbeta.dtype, p_.dbeta.at(sequence_.line, head_, token + s));
    }
  }

  // The reverse of `Chunk::prepare`, for one vector of channels. A gate's gradient is a sum over
  // what it decays, with no difference in it, so it is as accurate for strong gates as for weak.
  void undo_prepare(int64_t d, Matrix dq, Matrix dk) const {
    const int count = chunk_.count;
    Vec decayed[kChunk][kChunk], so_far[kChunk], d_decayed[kChunk];
    for (int t = 0; t < count; ++t) {
      const Vec gate = load(chunk_.gates[t] + d);
      so_far[t] = t ? so_far[t - 1] * gate : gate;
      for (int s = 0; s < t; ++s) decayed[t][s] = decayed[t - 1][s] * gate;
      decayed[t][t] = load(chunk_.k[t] + d), d_decayed[t] = load(d_until_end_[t] + d);
    }
    Vec d_so_far = load(d_decay_ + d);
    for (int t = count - 1; t >= 0; --t) {
      const Vec gate = load(chunk_.gates[t] + d), key = decayed[t][t],
                query = load(chunk_.q[t] + d);
      const Vec d_k_start = load(d_from_start_[t] + d),
                d_q_start = load(d_from_start_[count + t] + d);
      const float *const d_kk = d_pairs_[t], *const d_qk = d_pairs_[count + t];
      d_so_far = fma(d_k_start, key, fma(d_q_start, query, d_so_far));
      Vec d_gate = d_so_far * so_far[t];
      Vec d_query = fma(d_q_start, so_far[t], key * d_qk[t]);
      Vec d_key = fma(d_k_start, so_far[t], fma(splat(d_qk[t]), query, d_decayed[t]));
      d_so_far *= gate;
      for (int s = 0; s < t; ++s) {
        const Vec by_k = splat(d_kk[s]), by_q = splat(d_qk[s]), x = decayed[t][s];
        const Vec d_x = fma(by_k, key, fma(by_q, query, d_decayed[s]));
        d_key = fma(by_k, x, d_key), d_query = fma(by_q, x, d_query), d_gate = fma(d_x, x, d_gate);
        d_decayed[s] = d_x * gate;
      }
      store(dq[t] + d, load(dq[t] + d) + d_query), store(dk[t] + d, load(dk[t] + d) + d_key);
      store(dg_[t] + d, d_gate);
    }
  }

  static void write_sum(Vec terms, Dtype dtype, char* to) {
    float sum = sum_of_lanes(terms);
    narrow(&sum, 1, dtype, to);
  }

  void write_gate(float* channels, char* to) const {
    if (p_.per_channel) return write_row(channels, p_.key_dim, p_.dg, to, -kChunk);
    Vec terms = {};
    for (int64_t d = 0; d < keys_; d += kLanes) terms += load(channels + d);
    write_sum(terms, p_.dg.dtype, to);
  }

  // The reverse of `Chunk::read_key`.
  void write_key(const View& given, const View& to, int64_t key_head, int64_t token, float factor,
                 float scale, float* gradient) const {
    if (p_.normalize) {
      float* const x = d_until_end_[0];
      read_padded(given, given.at(sequence_.line, key_head, token), p_.key_dim, 0, x);
      const Vec along = splat(-dot(gradient, x, keys_) * factor * factor);
      for (int64_t d = 0; d < keys_; d += kLanes)
        store(gradient + d, fma(along, load(x + d), load(gradient + d)));
    }
    for (int64_t d = 0; d < keys_; d += kLanes)
      store(gradient + d, load(gradient + d) * (factor * scale));
    write_row(gradient, p_.key_dim, to, to.at(sequence_.line, key_head, token), -kChunk);
  }

  const Delta& p_;
  const DeltaSpans spans_;
  const int64_t span_tokens_;
  Chunk chunk_;
  const int64_t keys_, columns_;
  const Matrix span_states_, chunk_states_, d_states_, residuals_, dq_, dk_, dg_;
  // The gradients of the chunk's matrices. `d_pairs_` has the rows of kk's, and then of qk's.
  const Matrix d_read_, d_from_start_, d_until_end_, d_pairs_;
  const Matrix by_column_, by_key_;  // Transposes.
  float* const d_decay_;
  StatefulSequence sequence_{};
  int64_t head_ = 0;
};

inline size_t delta_vjp_floats(const Delta& p, DeltaSpans spans) {
  Scratch scratch{};
  DeltaBackward(p, spans, scratch);
  return scratch.used;
}

inline void run_delta_vjp(const Delta& p, DeltaSpans spans, const StatefulSequence& sequence,
                          int64_t key_head, float* memory, StopCheck& stop_check) {
  Scratch scratch{memory};
  DeltaBackward(p, spans, scratch).run(sequence, key_head, stop_check);
}
