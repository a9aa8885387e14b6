// What all the attention kernels share: scratch memory, a task's rows, and writing results.

// Up to so many rows of a KV head go to the decode kernel.
constexpr int kDecodeRows = kLanes == 16 ? 16 : 12;

template <class TaskKernel>
size_t scratch_floats(const Problem& p, int heads, int rows) {
  Scratch scratch{nullptr};
  Task task{};
  task.heads = heads, task.rows = rows;
  TaskKernel(p, task, scratch);
  return scratch.used;
}

template <class TaskKernel>
void run_task(const Problem& p, const Task& task, float* memory, StopCheck& stop_check) {
  Scratch scratch{memory};
  TaskKernel(p, task, scratch).run(stop_check);
}

// One query of one head. ++ steps to the task's next row.
struct Row {
  const Problem& p;
  int64_t sequence, first_head, stop_head, head;
  int64_t token, position;  // of its query: along q's axis, and among the keys

  // In 32 bits, because a 64-bit division takes up to 90 cycles.
  Row(const Problem& p, const Task& task, uint32_t row)
      : p(p),
        sequence(task.sequence),
        first_head(task.kv_head * p.group + task.lowest_member),
        stop_head(first_head + task.members),
        head(first_head + (task.first_member + row) % task.members),
        token(task.first_query + (task.first_member + row) / task.members),
        position(p.sequences[sequence].offset + token) {
    token += p.sequences[sequence].query_start;
  }

  void operator++() {
    if (++head < stop_head) return;
    head = first_head;
    ++token;
    ++position;
  }

  int64_t query() const { return token - p.sequences[sequence].query_start; }  // in its sequence
  char* in(const View& view, int64_t key = 0) const { return view.at(sequence, head, token, key); }
  float slope() const { return p.slopes[sequence * p.kv_heads * p.group + head]; }
};

// Reads the scaled query or its tangent, padded to whole vectors.
inline void read_query(const Row& row, const View& q, float* to) {
  const Problem& p = row.p;
  read_row(q, row.in(q), p.head_dim, to);
  for (int64_t d = 0; d < p.head_dim; d += kLanes) store(to + d, load(to + d) * p.scale);
}

ANYATTN_INLINE Vec soft_capped(Vec score, float cap) { return tanh(score * (1 / cap)) * cap; }

// The running maximum starts finite, so that a row with no visible key never meets -inf - -inf.
constexpr float kLowestMax = -FLT_MAX;

// A row's `row_sum` is relative to its `row_max`. `decay` makes what was relative to an older one
// so.
struct RowSum {
  float row_max, row_sum, decay;
};

inline RowSum with_sink(const Row& row, float row_max, float row_sum) {
  if (row.p.sinks.empty()) return {row_max, row_sum, 1};
  const float sink = row.p.sinks[row.head], top = std::max(row_max, sink);
  const float decay = std::exp(row_max - top);
  return {top, row_sum * decay + std::exp(sink - top), decay};
}

inline void write_row(const Row& row, const View& to, int64_t dim, const float* from,
                      float factor) {
  with_dtype(to.dtype,
             [&](auto dtype) { write_scaled<dtype.value>(from, factor, dim, row.in(to)); });
}

// A row that sees no key gives zeros, whatever `weighted` holds.
inline void write_mean(const Row& row, const View& to, const float* weighted, RowSum sum) {
  if (sum.row_sum == 0)
    std::memset(row.in(to), 0, row.p.value_dim * item_size(to.dtype));
  else
    write_row(row, to, row.p.value_dim, weighted, sum.decay / sum.row_sum);
}

// Normalises and writes a row whose `row_sum` and `weighted` values are relative to `row_max`.
inline void write_result(const Row& row, float row_max, float row_sum, const float* weighted) {
  const Problem& p = row.p;
  const RowSum sum = with_sink(row, row_max, row_sum);
  write_mean(row, p.out, weighted, sum);
  if (p.lse) {
    const float lse = sum.row_max + std::log(sum.row_sum);
    std::memcpy(row.in(p.lse), &lse, sizeof lse);
    const float largest = row_sum > 0 ? row_max : std::log(row_sum);  // -inf with no key, or NaN
    if (p.wants_max) std::memcpy(row.in(p.lse, 1), &largest, sizeof largest);
  }
}

// Adds to packed floats that need not be aligned.
inline void add_floats(char* to, const float* from, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes, to += sizeof(Vec)) {
    const Vec sum = load(to) + load(from + i);
    std::memcpy(to, &sum, sizeof sum);
  }
  for (; i < count; ++i, to += sizeof(float)) {
    const float sum = load<float>(to) + from[i];
    std::memcpy(to, &sum, sizeof sum);
  }
}

// A part keeps (row_max, row_sum) and not its lse, which a huge bias would make too coarse.
inline void keep_part(float* kept, float row_max, float row_sum, const float* weighted,
                      int64_t dim) {
  kept[0] = row_max, kept[1] = row_sum;
  std::memcpy(kept + 2, weighted, dim * sizeof(float));
}

// Adds a row's next part to those that are kept. A part that has no keys changes nothing. It is
// never inlined, so that whoever joins the parts rounds alike.
__attribute__((noinline)) inline void join_part(float* kept, float row_max, float row_sum,
                                                const float* weighted, int64_t dim) {
  const float top = std::max(kept[0], row_max);
  const Vec old = exp(splat(kept[0] - top)), own = exp(splat(row_max - top));
  kept[0] = top, kept[1] = kept[1] * old[0] + row_sum * own[0];
  float* const sums = kept + 2;
  int64_t d = 0;
  for (; d + kLanes <= dim; d += kLanes)
    store(sums + d, fma(load(sums + d), old, load(weighted + d) * own));
  for (; d < dim; ++d) sums[d] = sums[d] * old[0] + weighted[d] * own[0];
}

inline void merge_partials(const Problem& p, const Task& task, int64_t count) {
  float* kept = task.partial;
  for (Task head = task; head.kv_head < task.kv_head + task.heads; ++head.kv_head) {
    Row row(p, head, 0);
    for (int index = 0; index < task.rows; ++index, ++row, kept += partial_floats(p.value_dim)) {
      for (int64_t part = 1; part < count; ++part) {
        const float* other = kept + part * task.part_stride;
        join_part(kept, other[0], other[1], other + 2, p.value_dim);
      }
      write_result(row, kept[0], kept[1], kept + 2);
    }
  }
}
