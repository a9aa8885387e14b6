// What the gated delta rule does with one chunk of one head's tokens. From the state S:
//
//   U = beta (V - K' S - kk U)      out = Q' S + qk U      next S = diag(decay) S + K"ᵀ U
//
// K' and Q' are decayed from the chunk's start, and K" until its end. kk[t][s] and qk[t][s] are the
// products of token t's key and query with key s, decayed from s until t. Every decay is a product
// of gates, so none overflows, and no sum has a term from a later token.

constexpr int kChunk = Delta::kChunk;
// The triangular sums work on this many vectors of columns at once, so rows are padded to that.
constexpr int kRowVectors = 4;

struct Chunk {
  const Delta& p;
  const int64_t keys, columns, padded_columns;  // `keys` is Dk, in whole vectors
  const Matrix q, k, gates;
  const Matrix from_start;  // K', and after its last row Q'
  const Matrix until_end;   // K"
  const Matrix read;        // `from_start` times S
  const Matrix updates;     // U
  float* const decay;
  int count = 0;
  float beta[kChunk], q_factors[kChunk], k_factors[kChunk];
  float kk[kChunk][kChunk], qk[kChunk][kChunk];

  Chunk(const Delta& p, int64_t columns, Scratch& scratch)
      : p(p),
        keys(round_up(p.key_dim, kLanes)),
        columns(columns),
        padded_columns(round_up(columns, kRowVectors * kLanes)),
        q(Matrix::in(scratch, kChunk, keys)),
        k(Matrix::in(scratch, kChunk, keys)),
        gates(Matrix::in(scratch, kChunk, keys)),
        from_start(Matrix::in(scratch, 2 * kChunk, keys)),
        until_end(Matrix::in(scratch, kChunk, keys)),
        read(Matrix::in(scratch, 2 * kChunk, padded_columns)),
        updates(Matrix::in(scratch, kChunk, padded_columns)),
        decay(scratch.take(keys)) {}

  // All that doesn't depend on the state or on v. `token` counts within the line, and the
  // next chunk lies `ahead` tokens on.
  void prepare(int64_t line, int64_t head, int64_t token, int tokens, int64_t ahead) {
    count = tokens, ahead_ = ahead;
    read_gates(line, head, token);
    for (int t = 0; t < count; ++t) {
      q_factors[t] = read_key(p.q, p.q.at(line, head / p.group(), token + t), p.scale, q[t]);
      k_factors[t] = read_key(p.k, p.k.at(line, head / p.group(), token + t), 1, k[t]);
      pair_with_earlier(t);
    }
    for (int64_t d = 0; d < keys; d += kLanes) {
      Vec so_far = splat(1);
      for (int t = 0; t < count; ++t) {
        so_far *= load(gates[t] + d);
        store(from_start[t] + d, load(k[t] + d) * so_far);
        store(from_start[count + t] + d, load(q[t] + d) * so_far);
      }
      store(decay + d, so_far);
    }
  }

  // `first` is the first of these columns in the chunk's first token.
  void read_values(const View& view, const char* first, Matrix to) const {
    for (int t = 0; t < count; ++t) {
      read_padded(view, first + t * view.strides[2], columns, padded_columns, to[t]);
      fetch_row(view, first + t * view.strides[2], ahead_, columns);
    }
  }

  // From V in `values` to the residual, U / beta, in its place. With `outputs`, the second half of
  // `read` becomes the output.
  template <bool outputs>
  void solve(Matrix state, Matrix values) {
    if (count == 1) {
      read_for_one_token(state);
    } else {
      product(from_start, state, (1 + outputs) * count, p.key_dim, padded_columns, read);
    }
    for (int t = 0; t < count; ++t) {
      for (int64_t column = 0; column < padded_columns; column += kRowVectors * kLanes) {
        Vec known[kRowVectors], out[kRowVectors] = {};
        UNROLLED_FOR (int n = 0; n < kRowVectors; ++n) {
          known[n] = load(read[t] + column + n * kLanes);
          if (outputs) out[n] = load(read[count + t] + column + n * kLanes);
        }
        for (int s = 0; s < t; ++s) {
          UNROLLED_FOR (int n = 0; n < kRowVectors; ++n) {
            const Vec update = load(updates[s] + column + n * kLanes);
            known[n] = fma(splat(kk[t][s]), update, known[n]);
            if (outputs) out[n] = fma(splat(qk[t][s]), update, out[n]);
          }
        }
        UNROLLED_FOR (int n = 0; n < kRowVectors; ++n) {
          const int64_t at = column + n * kLanes;
          const Vec residual = load(values[t] + at) - known[n], update = residual * beta[t];
          store(values[t] + at, residual), store(updates[t] + at, update);
          if (outputs) store(read[count + t] + at, fma(splat(qk[t][t]), update, out[n]));
        }
      }
    }
  }

  void advance(Matrix state, Matrix next) const {
    decay_and_add(decay, state, until_end, updates, p.key_dim, count, padded_columns, next);
  }

  // `advance` by one token, into memory that won't be read soon. Meanwhile this fetches the state
  // that lies `ahead` bytes on. The rows of `next` must start on multiples of 16 bytes.
  void advance_past_cache(Matrix state, Matrix next, int64_t ahead) const {
    const float* const update = updates[0];
    for (int64_t d = 0, stop = padded_columns; d < p.key_dim; ++d) {
      const Vec gate = splat(decay[d]), key = splat(until_end[0][d]);
      const float* const from = state[d];
      float* const to = next[d];
      for (int64_t line = 0; line < stop; line += 16) {
        fetch(reinterpret_cast<uintptr_t>(from + line) + ahead);
        UNROLLED_FOR (int64_t c = line; c < line + 16; c += kLanes)
          store_past_cache(to + c, fma(key, load(update + c), load(from + c) * gate));
      }
    }
    finish_stores_past_cache();
  }

  // Between a matrix and these columns of an entry of the caller's. -1 stands for zeros.
  void read_state(const View& view, int64_t entry, int64_t head, int64_t first, Matrix to) const {
    for (int64_t d = 0; d < p.key_dim; ++d) {
      const char* row = entry < 0 ? nullptr : view.at(entry, head, d, first);
      read_padded(view, row, row ? columns : 0, padded_columns, to[d]);
    }
  }
  void write_state(Matrix from, const View& view, int64_t entry, int64_t head,
                   int64_t first) const {
    for (int64_t d = 0; d < p.key_dim; ++d)
      std::memcpy(view.at(entry, head, d, first), from[d], columns * sizeof(float));
  }

 private:
  int64_t ahead_ = 0;

  static Vec gate_of(Vec g) { return bounded_exp(at_most(88, g)); }

  void read_gates(int64_t line, int64_t head, int64_t token) {
    const auto along_tokens = [&](View view, float* to) {
      view.strides[3] = view.strides[2];
      read_padded(view, view.at(line, head, token), count, 0, to);
    };
    along_tokens(p.beta, beta);
    if (p.per_channel) {
      for (int t = 0; t < count; ++t) {
        read_padded(p.g, p.g.at(line, head, token + t), p.key_dim, 0, gates[t]);
        fetch_row(p.g, p.g.at(line, head, token + t), ahead_, p.key_dim);
        for (int64_t d = 0; d < keys; d += kLanes) store(gates[t] + d, gate_of(load(gates[t] + d)));
      }
      return;
    }
    float each[kChunk];
    along_tokens(p.g, each);
    for (int t = 0; t < count; t += kLanes) store(each + t, gate_of(load(each + t)));
    for (int t = 0; t < count; ++t)
      for (int64_t d = 0; d < keys; d += kLanes) store(gates[t] + d, splat(each[t]));
  }

  // Returns what `normalize` has multiplied it by.
  float read_key(const View& view, const char* from, float scale, float* to) const {
    read_padded(view, from, p.key_dim, 0, to);
    fetch_row(view, from, ahead_, p.key_dim);
    const float factor = p.normalize ? 1 / square_root(splat(dot(to, to, keys) + 1e-6f))[0] : 1;
    for (int64_t d = 0; d < keys; d += kLanes) store(to + d, load(to + d) * (factor * scale));
    return factor;
  }

  // Decays the earlier keys in `until_end` by token t's gates, and fills row t of kk and qk.
  void pair_with_earlier(int t) {
    std::memcpy(until_end[t], k[t], keys * sizeof(float));
    qk[t][t] = dot(q[t], k[t], keys);
    for (int first = 0; first < t; first += 4) {
      with_constant<4>(t - first, [&](auto some) {
        Vec by_k[4] = {}, by_q[4] = {};
        const Matrix earlier = until_end.from(first);
        const float *const own_gates = gates[t], *const own_k = k[t], *const own_q = q[t];
        for (int64_t d = 0, stop = keys; d < stop; d += kLanes) {
          const Vec gate = load(own_gates + d), key = load(own_k + d), query = load(own_q + d);
          UNROLLED_FOR (int s = 0; s < some.value; ++s) {
            const Vec decayed = load(earlier[s] + d) * gate;
            store(earlier[s] + d, decayed);
            by_k[s] = fma(decayed, key, by_k[s]), by_q[s] = fma(decayed, query, by_q[s]);
          }
        }
        float sums[4];
        store_sums(kk[t] + first, by_k[0], by_k[1], by_k[2], by_k[3]);
        store_sums(sums, by_q[0], by_q[1], by_q[2], by_q[3]);
        std::copy_n(sums, some.value, qk[t] + first);
      });
    }
  }

  // One token's time goes into reading the state, so this reads it in the order of memory.
  void read_for_one_token(Matrix state) const {
    float *const by_k = read[0], *const by_q = read[1];
    const int64_t stop = padded_columns;
    std::fill_n(by_k, stop, 0.f), std::fill_n(by_q, stop, 0.f);
    for (int64_t first = 0; first < p.key_dim; first += 4) {
      with_constant<4>(static_cast<int>(std::min<int64_t>(4, p.key_dim - first)), [&](auto some) {
        Vec key[some.value], query[some.value];
        UNROLLED_FOR (int d = 0; d < some.value; ++d)
          key[d] = splat(from_start[0][first + d]), query[d] = splat(from_start[1][first + d]);
        const Matrix rows = state.from(first);
        uintptr_t later = reinterpret_cast<uintptr_t>(rows.data) + 8 * sizeof(float) * rows.pitch;
        for (int64_t column = 0; column < stop; column += kLanes) {
          for (int bytes = 0; bytes < 16 * kLanes; bytes += 64, later += 64) fetch(later);
          Vec k_sum = load(by_k + column), q_sum = load(by_q + column);
          UNROLLED_FOR (int d = 0; d < some.value; ++d) {
            const Vec x = load(rows[d] + column);
            k_sum = fma(key[d], x, k_sum), q_sum = fma(query[d], x, q_sum);
          }
          store(by_k + column, k_sum), store(by_q + column, q_sum);
        }
      });
    }
  }
};
