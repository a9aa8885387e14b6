// What the attention kernels share: a call's arguments, the rules of the contract, and the output.
//
// MLX puts <metal_stdlib> ahead of this. Only what the specification promises is used: C++14, no
// member functions, and no knowledge of which lane holds which element of a simdgroup_matrix.

#define UNROLLED _Pragma("clang loop unroll(full)")

namespace anyattn {

enum { LANES = 32, LAST_POSITION = 0x7fffffff };

// The entries of `plan`: `Plan` in fused.py, and then those of each batch row.
enum {
  PLAN_KV_HEADS,
  PLAN_GROUP,
  PLAN_QUERIES,
  PLAN_KEYS,
  PLAN_HEAD_DIM,
  PLAN_VALUE_DIM,
  PLAN_SPLITS,
  PLAN_LEFT,
  PLAN_RIGHT,
  PLAN_SCALE,
  PLAN_SOFTCAP,
  PLAN_PAGE_SIZE,
  PLAN_PAGES,
  PLAN_GIVEN,
  PLAN_SIZE
};
enum { BATCH_QUERIES, BATCH_KEYS, BATCH_OFFSET, BATCH_PAGE_START, BATCH_SIZE };

// The bits of PLAN_GIVEN: `Given` in fused.py. An input that isn't given must not be read.
enum {
  GIVEN_MASK = 1,
  GIVEN_BIAS = 2,
  GIVEN_WIDE_BIAS = 4,
  GIVEN_SLOPES = 8,
  GIVEN_SINKS = 16,
  GIVEN_SCALES = 32,
  GIVEN_POSITIONS = 64
};

// An array of rank 4. Its strides may be zero or negative.
template <typename E>
struct View {
  const device E* data;
  long batch, head, token, column;
};

template <typename E>
inline View<E> view_of(const device E* data, const constant int64_t* strides) {
  return View<E>{data, strides[0], strides[1], strides[2], strides[3]};
}

template <typename T, typename KV>
struct Arrays {
  View<T> q;                        // [B, Hq, L, D]
  View<KV> k, v;                    // [B, Hkv, slots, D]; a pool is broadcast over B
  View<bool> mask;                  // [B, Hq, L, S]
  View<T> bias;                     // [B, Hq, L, S]
  View<float> wide_bias;            // [B, Hq, L, S]
  View<float> slopes, sinks;        // [B, Hq, 1, 1]
  View<float> k_scales, v_scales;   // [B, Hkv, slots, 1]
  const device int32_t* table;      // [B, pages]
  const device int32_t* positions;  // [B, S], counted from each batch row's first key
  device T* out;                    // [B, Hq, L, Dv]
  device float* lse;                // [B, Hq, L]
  device float* partials;           // [B, Hq, L, splits, Dv + 2]: sums, then maximum and sum
};

// A threadgroup's work: some rows of one KV head, one split of their keys, and some columns of V.
// A row is one query of one head. Heads vary fastest, so that neighbouring rows see the same keys.
struct Task {
  int kv_heads, group, queries, keys, head_dim, value_dim, splits, page_size, pages, given;
  long left, right;
  float scale, softcap;  // a softcap of 0 is none

  int batch, kv_head, first_row, split, first_column;
  int own_queries, page_start;  // of the batch row
  long offset;                  // the position of its first query
  int first_key, stop_key;
};

struct Row {
  bool exists;   // in the output
  bool attends;  // and within q_lengths
  int head, query;
  int earliest, latest;  // the positions that it sees
  int position;          // its own, or the nearest that a key could have
  float beyond;          // how far its own lies beyond that
  float slope, sink;
};

// Elements

template <typename E>
inline float number_of(E element) {
  return static_cast<float>(element);
}

// FP8 e4m3fn.
inline float number_of(uint8_t code) {
  const uint bits = uint(code) & 127u;
  const float normal = bits == 127u ? NAN : as_type<float>((bits << 20) + (120u << 23));
  const float size = bits < 8u ? float(bits) * (1.0f / 512.0f) : normal;
  return code < 128 ? size : -size;
}

template <typename E>
inline long start_of(const thread View<E>& x, int batch, int head, int token) {
  return batch * x.batch + head * x.head + token * x.token;
}

template <typename E>
inline E element_of(const thread View<E>& x, int batch, int head, int token, int column) {
  return x.data[start_of(x, batch, head, token) + column * x.column];
}

// N columns of the vector that lies at `start`, with zeros from column `width` on.
template <int N, typename E>
inline void read_columns(thread float* into, const thread View<E>& x, long start, int column,
                         int width) {
  if (x.column == 1 && column + N <= width) {  // The compiler can make this one load.
    const device E* from = x.data + start + column;
    UNROLLED for (int i = 0; i < N; ++i) into[i] = number_of(from[i]);
  } else {
    UNROLLED for (int i = 0; i < N; ++i) {
      into[i] = column + i < width ? number_of(x.data[start + (column + i) * x.column]) : 0.0f;
    }
  }
}

// Tasks and rows

inline int bounded(long x, int low, int high) { return x < low ? low : x > high ? high : int(x); }

inline int pieces_in(int count, int size) { return count / size + (count % size != 0 ? 1 : 0); }

// How many of the batch row's `keys` lie before a position.
template <typename A>
inline int keys_before(const thread A& a, const thread Task& t, int keys, long position) {
  if (!(t.given & GIVEN_POSITIONS)) return bounded(position, 0, keys);
  int low = 0, high = keys;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (a.positions[long(t.batch) * t.keys + middle] < position) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The grid's y counts blocks of `rows`, and its z splits and blocks of `columns`.
template <typename A>
inline Task task_of(const thread A& a, const device int64_t* plan, uint3 place, int rows,
                    int tile_keys, int columns) {
  Task t;
  t.kv_heads = int(plan[PLAN_KV_HEADS]);
  t.group = int(plan[PLAN_GROUP]);
  t.queries = int(plan[PLAN_QUERIES]);
  t.keys = int(plan[PLAN_KEYS]);
  t.head_dim = int(plan[PLAN_HEAD_DIM]);
  t.value_dim = int(plan[PLAN_VALUE_DIM]);
  t.splits = int(plan[PLAN_SPLITS]);
  t.left = plan[PLAN_LEFT];
  t.right = plan[PLAN_RIGHT];
  t.scale = as_type<float>(int(plan[PLAN_SCALE]));
  t.softcap = as_type<float>(int(plan[PLAN_SOFTCAP]));
  t.page_size = int(plan[PLAN_PAGE_SIZE]);
  t.pages = int(plan[PLAN_PAGES]);
  t.given = int(plan[PLAN_GIVEN]);

  const int blocks = pieces_in(t.group * t.queries, rows);
  t.first_row = int(place.y) % blocks * rows;
  t.kv_head = int(place.y) / blocks % t.kv_heads;
  t.batch = int(place.y) / blocks / t.kv_heads;
  t.split = int(place.z) % t.splits;
  t.first_column = int(place.z) / t.splits * columns;

  const device int64_t* own = plan + int(PLAN_SIZE) + long(t.batch) * int(BATCH_SIZE);
  t.own_queries = int(own[BATCH_QUERIES]);
  t.page_start = int(own[BATCH_PAGE_START]);
  t.offset = own[BATCH_OFFSET];

  // Keys that none of these rows sees are never read. The splits share the rest, in whole tiles.
  const int first_query = t.first_row / t.group;
  const int last_query = metal::min((t.first_row + rows - 1) / t.group, t.own_queries - 1);
  const int keys = first_query <= last_query ? int(own[BATCH_KEYS]) : 0;
  const int first = keys_before(a, t, keys, t.offset + first_query - t.left);
  const int stop = keys_before(a, t, keys, t.offset + last_query + t.right + 1);
  const long share = long(pieces_in(pieces_in(stop - first, tile_keys), t.splits)) * tile_keys;
  t.first_key = bounded(first + t.split * share, first, stop);
  t.stop_key = bounded(t.first_key + share, first, stop);
  return t;
}

template <typename A>
inline Row row_of(const thread A& a, const thread Task& t, int index) {
  Row r;
  r.query = (t.first_row + index) / t.group;
  r.head = t.kv_head * t.group + (t.first_row + index) % t.group;
  r.exists = r.query < t.queries;
  r.attends = r.query < t.own_queries;

  const long position = t.offset + r.query;
  r.earliest = bounded(position - t.left, 0, LAST_POSITION);
  r.latest = r.attends ? bounded(position + t.right, -1, LAST_POSITION) : -1;
  r.position = bounded(position, 0, LAST_POSITION);
  r.beyond = metal::fabs(float(position - r.position));

  r.slope = (t.given & GIVEN_SLOPES) ? element_of(a.slopes, t.batch, r.head, 0, 0) : 0.0f;
  const bool has_sink = (t.given & GIVEN_SINKS) && r.attends && t.split == 0;
  r.sink = has_sink ? element_of(a.sinks, t.batch, r.head, 0, 0) : -INFINITY;
  return r;
}

// Four columns of a row's query, times the scale.
template <typename A>
inline void read_query(thread float* into, const thread A& a, const thread Task& t,
                       const thread Row& r, int column) {
  const long start = start_of(a.q, t.batch, r.head, r.query);
  read_columns<4>(into, a.q, start, column, r.attends ? t.head_dim : 0);
  UNROLLED for (int i = 0; i < 4; ++i) into[i] *= t.scale;
}

// Keys

// Where a key lies in K and V. Past the task's last key, it is where that one lies.
template <typename A>
inline int slot_of(const thread A& a, const thread Task& t, int key) {
  const int held = metal::min(key, t.stop_key - 1) + t.page_start;
  if (t.page_size == 0) return held;
  return a.table[long(t.batch) * t.pages + held / t.page_size] * t.page_size + held % t.page_size;
}

// What a slot's codes must be multiplied by.
inline float scale_of(const thread View<float>& scales, const thread Task& t, int slot) {
  return (t.given & GIVEN_SCALES) ? element_of(scales, t.batch, t.kv_head, slot, 0) : 1.0f;
}

// The score for a scaled product of q and k. A hidden key's is -inf, even if its product is NaN.
template <typename A>
inline float score_of(const thread A& a, const thread Task& t, const thread Row& r, int key,
                      float product) {
  if (key >= t.stop_key) return -INFINITY;
  const int position =
      (t.given & GIVEN_POSITIONS) ? a.positions[long(t.batch) * t.keys + key] : key;
  if (position < r.earliest || position > r.latest) return -INFINITY;

  float score = product;
  if (t.softcap != 0.0f) score = t.softcap * metal::precise::tanh(score / t.softcap);
  if (t.given & GIVEN_SLOPES) {
    score -= r.slope * (metal::fabs(float(position - r.position)) + r.beyond);
  }
  if (!(t.given & (GIVEN_MASK | GIVEN_BIAS | GIVEN_WIDE_BIAS))) return score;

  if ((t.given & GIVEN_MASK) && !element_of(a.mask, t.batch, r.head, r.query, key)) {
    return -INFINITY;
  }
  float added = 0.0f;
  if (t.given & GIVEN_BIAS) added += number_of(element_of(a.bias, t.batch, r.head, r.query, key));
  if (t.given & GIVEN_WIDE_BIAS) added += element_of(a.wide_bias, t.batch, r.head, r.query, key);
  return added == -INFINITY ? -INFINITY : score + added;
}

// exp(score - row_max). Until a row sees a key its maximum is -inf, which would make that NaN.
inline float weight_of(float score, float row_max) {
  return metal::precise::exp2((score - (row_max == -INFINITY ? 0.0f : row_max)) * M_LOG2E_F);
}

// Output. With one split it is final. Otherwise merge.metal finishes it.

inline float mean_of(float sum, float row_sum) { return row_sum == 0.0f ? 0.0f : sum / row_sum; }

inline long index_of(const thread Task& t, const thread Row& r) {
  return (long(t.batch) * t.kv_heads * t.group + r.head) * t.queries + r.query;
}

inline long partial_of(const thread Task& t, const thread Row& r) {
  return (index_of(t, r) * t.splits + t.split) * (t.value_dim + 2);
}

template <typename T, typename KV>
inline void write_sum(const thread Arrays<T, KV>& a, const thread Task& t, const thread Row& r,
                      int column, float sum, float row_sum) {
  if (!r.exists || column >= t.value_dim) return;
  if (t.splits == 1) {
    a.out[index_of(t, r) * t.value_dim + column] = static_cast<T>(mean_of(sum, row_sum));
  } else {
    a.partials[partial_of(t, r) + column] = sum;
  }
}

template <typename A>
inline void write_total(const thread A& a, const thread Task& t, const thread Row& r, float row_max,
                        float row_sum) {
  if (!r.exists || t.first_column != 0) return;
  if (t.splits == 1) {
    a.lse[index_of(t, r)] = row_max + metal::precise::log(row_sum);
  } else {
    a.partials[partial_of(t, r) + t.value_dim] = row_max;
    a.partials[partial_of(t, r) + t.value_dim + 1] = row_sum;
  }
}

}  // namespace anyattn
