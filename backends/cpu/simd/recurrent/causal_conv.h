// The causal convolution and its vjp, on a strip of channels. A sequence's *places* are the rows of
// its state and then its tokens, so token i sees the places from i to i + W - 1.

class ConvStrip {
 public:
  ConvStrip(const CausalConv& p, int64_t first, int64_t most, Scratch& scratch)
      : p(p),
        first(first),
        count(std::min(most, p.channels - first)),
        held(p.width - 1),
        taps(Matrix::in(scratch, p.width + 1, most)),
        sums(scratch.take(most)),
        ring_(Matrix::in(scratch, p.width, most)) {}

  const CausalConv& p;
  const int64_t first, count, held;
  const Matrix taps;  // The bias comes after them.
  float* const sums;

  void read_weights() const {
    read_padded(p.bias, p.bias ? p.bias.at(0, 0, 0, first) : nullptr, p.bias ? count : 0, count,
                taps[p.width]);
    const int size = item_size(p.weight.dtype);
    if (p.width == 4 && p.weight.strides[3] == size && p.weight.strides[2] == 4 * size)
      return read_four_taps();
    View along_channels = p.weight;
    along_channels.strides[3] = p.weight.strides[2];
    for (int64_t tap = 0; tap < p.width; ++tap)
      read_padded(along_channels, p.weight.at(0, 0, first, tap), count, 0, taps[tap]);
  }

  float* row(int64_t place) const { return ring_[place % p.width]; }

  void read(const StatefulSequence& sequence, int64_t place) const {
    float* const to = row(place);
    if (place >= held) {
      const char* token = p.x.at(0, sequence.line, sequence.start + place - held, first);
      read_padded(p.x, token, count, 0, to);
      return fetch_row(p.x, token, 2, count);
    }
    if (sequence.read < 0) return read_padded(p.x, nullptr, 0, count, to);
    read_padded(p.state, p.state.at(0, sequence.read, place, first), count, 0, to);
    if (p.state.dtype == p.x.dtype) return;
    narrow(to, count, p.x.dtype, bytes_of(sums));
    widen(p.x.dtype, bytes_of(sums), count, to);
  }

  // Fills `sums` with finish(channel, sum) for a token whose places have been read.
  template <class Finish>
  ANYATTN_INLINE void convolve(int64_t token, Finish finish) const {
    const float* partial = taps[p.width];
    float* const to = sums;
    for (int64_t tap = 0, stop = count; tap < p.width; tap += 4, partial = to) {
      const bool is_last = tap + 4 >= p.width;
      with_constant<4>(static_cast<int>(p.width - tap), [&](auto some) {
        const float *rows[some.value], *weights[some.value];
        UNROLLED_FOR (int i = 0; i < some.value; ++i)
          rows[i] = row(token + tap + i), weights[i] = taps[tap + i];
        for (int64_t c = 0; c < stop; c += kLanes) {
          Vec sum = load(partial + c);
          UNROLLED_FOR (int i = 0; i < some.value; ++i)
            sum = fma(load(rows[i] + c), load(weights[i] + c), sum);
          store(to + c, is_last ? finish(c, sum) : sum);
        }
      });
    }
  }

 private:
  // Nearly every model has four, and one token's time would go into gathering them one by one.
  void read_four_taps() const {
    float* const joined = ring_.data;
    read_padded(p.weight, p.weight.at(0, 0, first), 4 * count, 4 * round_up(count, kLanes), joined);
    for (int64_t c = 0; c < count; c += kLanes) {
      Vec even[2], odd[2], tap[4];
      UNROLLED_FOR (int i = 0; i < 2; ++i) {
        const float* pair = joined + 4 * c + 2 * i * kLanes;
        unzip(load(pair), load(pair + kLanes), even[i], odd[i]);
      }
      unzip(even[0], even[1], tap[0], tap[2]), unzip(odd[0], odd[1], tap[1], tap[3]);
      UNROLLED_FOR (int i = 0; i < 4; ++i) store(taps[i] + c, tap[i]);
    }
  }

  const Matrix ring_;
};

inline size_t conv_floats(const CausalConv& p) {
  Scratch scratch{};
  ConvStrip(p, 0, p.kStrip, scratch);
  return scratch.used;
}

inline void run_conv(const CausalConv& p, int64_t first, const TokenRun* run, const TokenRun* stop,
                     float* memory) {
  Scratch scratch{memory};
  const ConvStrip strip(p, first, p.kStrip, scratch);
  strip.read_weights();
  for (const bool silu = p.silu; run < stop; ++run) {
    const StatefulSequence& sequence = *run->sequence;
    for (int64_t i = 0; i < strip.held; ++i) strip.read(sequence, run->first + i);
    for (int64_t token = run->first; token < run->stop; ++token) {
      strip.read(sequence, token + strip.held);
      strip.convolve(token, [=](int64_t, Vec x) { return silu ? functions::silu(x, x) : x; });
      write_row(strip.sums, strip.count, p.out,
                p.out.at(0, sequence.line, sequence.start + token, first), 2);
    }
    if (run->stop < sequence.length || sequence.write < 0) continue;
    for (int64_t i = 0; i < strip.held; ++i)
      narrow(strip.row(sequence.length + i), strip.count, p.last_state.dtype,
             p.last_state.at(0, sequence.write, i, first));
  }
}

// One task sums all the tokens' shares of a strip's dweight and dbias, in their order.
class ConvBackward {
 public:
  ConvBackward(const CausalConv& p, int64_t first, Scratch& scratch)
      : p_(p),
        strip_(p, first, p.kVjpStrip, scratch),
        d_out_(scratch.take(p.kVjpStrip)),
        d_ring_(Matrix::in(scratch, p.width, p.kVjpStrip)),
        recent_(Matrix::in(scratch, p.width + 1, p.kVjpStrip)),
        totals_(Matrix::in(scratch, p.width + 1, p.kVjpStrip)) {}

  void run(StopCheck& stop_check) {
    std::fill(d_ring_.data, totals_[p_.width + 1], 0.f);
    strip_.read_weights();
    int64_t done = 0;
    for (const StatefulSequence& sequence : p_.sequences) {
      for (int64_t i = 0; i < strip_.held; ++i) strip_.read(sequence, i);
      for (int64_t token = 0; token < sequence.length; ++token) {
        if (++done % kRecentTokens == 0) {
          if (stop_check.stopped()) return;
          add_recent();
        }
        go_back(sequence, token);
        write(sequence, token);
      }
      for (int64_t i = 0; i < strip_.held; ++i) {
        if (p_.d_last_state) {
          const char* from = p_.d_last_state.at(0, sequence.write, i, strip_.first);
          read_padded(p_.d_last_state, from, strip_.count, 0, d_out_);
          add(d_out_, d_row(sequence.length + i));
        }
        write(sequence, sequence.length + i);
      }
    }
    add_recent();
    for (int64_t c = 0; c < strip_.count; ++c)
      for (int64_t tap = 0; tap < p_.width; ++tap)
        narrow(totals_[tap] + c, 1, p_.dweight.dtype, p_.dweight.at(0, 0, strip_.first + c, tap));
    if (p_.dbias)
      narrow(totals_[p_.width], strip_.count, p_.dbias.dtype, p_.dbias.at(0, 0, 0, strip_.first));
  }

 private:
  // Sums are taken in two stages, or one over a long batch would drift.
  static constexpr int64_t kRecentTokens = 128;

  float* d_row(int64_t place) const { return d_ring_[place % p_.width]; }

  void add(const float* x, float* to) const {
    for (int64_t c = 0; c < strip_.count; c += kLanes) store(to + c, load(to + c) + load(x + c));
  }

  void add_recent() const {
    for (int64_t i = 0; i <= p_.width; ++i) add(recent_[i], totals_[i]);
    std::fill(recent_.data, recent_[p_.width + 1], 0.f);
  }

  void go_back(const StatefulSequence& sequence, int64_t token) const {
    const char* given = p_.d_out.at(0, sequence.line, sequence.start + token, strip_.first);
    read_padded(p_.d_out, given, strip_.count, 0, d_out_);
    fetch_row(p_.d_out, given, 2, strip_.count);
    strip_.read(sequence, token + strip_.held);
    const float* d_sums = d_out_;
    if (p_.silu) {
      strip_.convolve(token, [d_sums](int64_t c, Vec x) {
        const Vec odds = bounded_exp(-abs(x)), larger = 1.f / (odds + 1.f), smaller = odds * larger;
        return load(d_sums + c) * fma(x * smaller, larger, x < 0.f ? smaller : larger);
      });
      d_sums = strip_.sums;
    }
    add(d_sums, recent_[p_.width]);
    for (int64_t tap = 0; tap < p_.width; ++tap) {
      const float *const x = strip_.row(token + tap), *const weight = strip_.taps[tap];
      float *const dx = d_row(token + tap), *const dweight = recent_[tap];
      for (int64_t c = 0, stop = strip_.count; c < stop; c += kLanes) {
        const Vec d_sum = load(d_sums + c);
        store(dx + c, fma(d_sum, load(weight + c), load(dx + c)));
        store(dweight + c, fma(d_sum, load(x + c), load(dweight + c)));
      }
    }
  }

  // For a place that no later token sees.
  void write(const StatefulSequence& sequence, int64_t place) const {
    const int64_t token = sequence.start + place - strip_.held;
    narrow(d_row(place), strip_.count, p_.dx.dtype,
           place < strip_.held ? p_.dstate.at(0, sequence.write, place, strip_.first)
                               : p_.dx.at(0, sequence.line, token, strip_.first));
    std::fill_n(d_row(place), p_.kVjpStrip, 0.f);
  }

  const CausalConv& p_;
  const ConvStrip strip_;
  float* const d_out_;
  const Matrix d_ring_, recent_, totals_;
};

inline size_t conv_vjp_floats(const CausalConv& p) {
  Scratch scratch{};
  ConvBackward(p, 0, scratch);
  return scratch.used;
}

inline void run_conv_vjp(const CausalConv& p, int64_t first, float* memory, StopCheck& stop_check) {
  Scratch scratch{memory};
  ConvBackward(p, first, scratch).run(stop_check);
}
