// What the attention kernels share: a call's arguments, how they are read, and the output.

namespace anyattn {

enum { LAST_POSITION = 0x7fffffff, KEY_ALIGNMENT = 32 };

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

// A pool has no batch axis. MLX has all codes as uint8, and E says which kind they are.
template <typename E, typename Stored>
inline View<E> stored_view_of(const device Stored* stored, const constant int64_t* strides,
                              bool is_pool) {
  const device E* data = (const device E*)stored;
  return is_pool ? View<E>{data, 0, strides[0], strides[1], strides[2]} : view_of(data, strides);
}

// A byte of int4, whose low half is the earlier code.
struct TwoCodes {
  uint8_t both;
};

// MLX has no dtype for int4, so a flag says when E only stands in for it.
template <typename E, bool IS_INT4>
struct Element {
  typedef E Type;
};

template <typename E>
struct Element<E, true> {
  typedef TwoCodes Type;
};

template <typename OfK, typename OfV>
struct Elements {
  typedef OfK K;
  typedef OfV V;
};

// There are N sequences. If they are packed B is 1, and otherwise it is N.
template <typename T, typename KV>
struct Arrays {
  View<T> q;                       // [B, Hq, L, D]
  View<typename KV::K> k;          // [B or pages, Hkv, tokens, D]; a pool is [1, Hkv, slots, D]
  View<typename KV::V> v;          // likewise
  View<float> k_scales, v_scales;  // [1, Hkv, slots, 1]
  View<float> centers;             // [1, Hkv, C, D]
  View<bool> mask;                 // [N, Hq, L, S]
  View<bool> blocks;               // [N, Hq, query blocks, key blocks]
  View<T> bias;                    // [N, Hq, L, S]
  View<float> wide_bias;           // [N, Hq, L, S]
  View<int32_t> indices;           // [B, Hkv, L, K], sorted; they come in place of a wide bias
  View<float> slopes, sinks;       // [N, Hq, 1, 1]
  const device int32_t* settings;
  // The pages [N, table_width], then the positions [N, positions_width], which count from each
  // sequence's first key, and then the key ranges [B, L, 2].
  const device int32_t* tables;
  const device int64_t* plan;
  const device float* earlier;  // the partial sums of earlier launches
  device T* out;                // [B, Hq, L, Dv]
  device float* lse;            // [B, Hq, L]
  device float* partials;       // as spans.metal reads them
};

// A threadgroup's work: some rows of one sequence and KV head, one split of their keys, and some
// columns of V. A row is one query of one head. Heads vary fastest, so that neighbouring rows see
// the same keys.
struct Task {
  int kv_heads, group, tokens, head_dim, value_dim, page_size, given;
  int block_queries, block_keys;
  bool is_last, is_pool;
  long left, right;
  float scale, softcap;  // a softcap of 0 is none

  int sequence, batch, queries, first_token, first_slot, splits;
  long offset;  // the position of the sequence's first query
  long first_partial;
  long table_start, positions_start, ranges_start;  // the sequence's own, in `tables`

  int kv_head, first_row, split, first_column, first_key, stop_key;
  // The keys that it visits. With key indices these count entries of its one query's list, and the
  // two above only bound the keys.
  int first_entry, stop_entry;
};

// Where a key lies along the first and third axes of K and V.
struct Slot {
  int batch, token;
};

struct Row {
  bool exists;  // A sequence's last tile may have rows to spare.
  int head, query;
  int earliest, latest;  // the positions that it sees
  int start, stop;       // the keys in its range
  int position;          // its own, or the nearest that a key could have
  float beyond;          // how far its own lies beyond that
  float slope;
  uint word;  // for dropout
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

template <int N>
inline void read_columns(thread float* into, const thread View<TwoCodes>& x, long start, int column,
                         int width) {
  UNROLLED for (int i = 0; i < N; ++i) {
    const int at = metal::min(column + i, metal::max(width - 1, 0));
    const uint code = (uint(x.data[start + at / 2 * x.column].both) >> (at % 2 * 4)) & 15u;
    into[i] = column + i < width ? float(code) - 7.5f : 0.0f;
  }
}

// Tasks and rows

inline int bounded(long x, int low, int high) { return x < low ? low : x > high ? high : int(x); }

inline int pieces_in(int count, int size) { return count / size + (count % size != 0 ? 1 : 0); }

// How many of the sequence's `keys` lie before a position.
template <typename A>
inline int keys_before(const thread A& a, const thread Task& t, int keys, long position) {
  if (!(t.given & GIVEN_POSITIONS)) return bounded(position, 0, keys);
  int low = 0, high = keys;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (a.tables[t.positions_start + middle] < position) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A query's start and stop.
template <typename A>
inline const device int32_t* range_of(const thread A& a, const thread Task& t, int query) {
  return a.tables + t.ranges_start + 2 * long(query);
}

// All but its keys.
template <typename A>
inline Task bare_task(const thread A& a, uint3 place, int columns) {
  Task t;
  t.kv_heads = int(a.plan[HEADER_KV_HEADS]);
  t.group = int(a.plan[HEADER_GROUP]);
  t.tokens = int(a.plan[HEADER_TOKENS]);
  t.head_dim = int(a.plan[HEADER_HEAD_DIM]);
  t.value_dim = int(a.plan[HEADER_VALUE_DIM]);
  t.left = a.plan[HEADER_LEFT];
  t.right = a.plan[HEADER_RIGHT];
  t.is_last = a.plan[HEADER_IS_LAST] != 0;
  t.scale = as_type<float>(a.settings[SETTING_SCALE]);
  t.softcap = as_type<float>(a.settings[SETTING_SOFTCAP]);
  t.given = a.settings[SETTING_GIVEN];
  t.page_size = a.settings[SETTING_PAGE_SIZE];
  t.is_pool = a.settings[SETTING_IS_POOL] != 0;
  t.block_queries = a.settings[SETTING_BLOCK_QUERIES];
  t.block_keys = a.settings[SETTING_BLOCK_KEYS];

  const device int64_t* tile = tile_line(a.plan, long(place.y));
  t.sequence = int(tile[TILE_SEQUENCE]);
  t.first_row = int(tile[TILE_FIRST_ROW]);
  t.split = int(tile[TILE_SPLIT]);
  t.kv_head = int(place.z) % t.kv_heads;
  t.first_column = int(place.z) / t.kv_heads * columns;

  const device int64_t* sequence = sequence_line(a.plan, t.sequence);
  t.queries = int(sequence[SEQUENCE_QUERIES]);
  t.offset = sequence[SEQUENCE_OFFSET];
  t.batch = int(sequence[SEQUENCE_BATCH]);
  t.first_token = int(sequence[SEQUENCE_FIRST_TOKEN]);
  t.first_slot = int(sequence[SEQUENCE_FIRST_SLOT]);
  t.splits = int(sequence[SEQUENCE_SPLITS]);
  t.first_partial = sequence[SEQUENCE_FIRST_PARTIAL];
  t.table_start = t.sequence * a.plan[HEADER_TABLE_WIDTH];
  t.positions_start = a.plan[HEADER_POSITIONS_AT] + t.sequence * a.plan[HEADER_POSITIONS_WIDTH];
  t.ranges_start = a.plan[HEADER_RANGES_AT] + 2 * (long(t.batch) * t.tokens + t.first_token);
  return t;
}

template <typename A>
inline int key_count(const thread A& a, const thread Task& t) {
  return int(sequence_line(a.plan, t.sequence)[SEQUENCE_KEYS]);
}

template <typename A>
inline Task task_of(const thread A& a, uint3 place, int rows, int tile_keys, int columns) {
  Task t = bare_task(a, place, columns);
  // Keys that none of these rows sees are never read. The splits share the rest, in whole tiles.
  const int first_query = t.first_row / t.group;
  const bool is_listed = (t.given & GIVEN_INDICES) != 0;
  const int last_query =
      is_listed ? first_query : metal::min((t.first_row + rows - 1) / t.group, t.queries - 1);
  const int keys = key_count(a, t);
  int first = keys_before(a, t, keys, t.offset + first_query - t.left);
  int stop = keys_before(a, t, keys, t.offset + last_query + t.right + 1);
  if (t.given & GIVEN_RANGES) {
    int least = stop, greatest = first;
    for (int query = first_query; query <= last_query; ++query) {
      least = metal::min(least, range_of(a, t, query)[0]);
      greatest = metal::max(greatest, range_of(a, t, query)[1]);
    }
    first = metal::max(first, least);
    stop = bounded(greatest, first, stop);
  }
  t.first_key = first;
  t.stop_key = stop;
  if (is_listed) {
    stop = first < stop ? a.settings[SETTING_LISTED_KEYS] : 0;
    first = 0;
  }
  // A key then has the same place in its tile, and its simdgroup, whichever rows share the task.
  if (first < stop) first -= first % KEY_ALIGNMENT;
  const long share = long(pieces_in(pieces_in(stop - first, tile_keys), t.splits)) * tile_keys;
  t.first_entry = bounded(first + t.split * share, first, stop);
  t.stop_entry = bounded(t.first_entry + share, first, stop);
  if (!is_listed) {
    t.first_key = t.first_entry;
    t.stop_key = t.stop_entry;
  }
  return t;
}

template <typename A>
inline Row row_of(const thread A& a, const thread Task& t, int index) {
  Row r;
  r.query = (t.first_row + index) / t.group;
  r.head = t.kv_head * t.group + (t.first_row + index) % t.group;
  r.exists = (t.given & GIVEN_INDICES) ? r.query == t.first_row / t.group : r.query < t.queries;

  const long position = t.offset + r.query;
  r.earliest = bounded(position - t.left, 0, LAST_POSITION);
  r.latest = r.exists ? bounded(position + t.right, -1, LAST_POSITION) : -1;
  r.position = bounded(position, 0, LAST_POSITION);
  r.beyond = metal::fabs(float(position - r.position));

  const bool has_range = (t.given & GIVEN_RANGES) && r.exists;
  r.start = has_range ? range_of(a, t, r.query)[0] : 0;
  r.stop = has_range ? metal::min(range_of(a, t, r.query)[1], t.stop_key) : t.stop_key;

  r.slope = (t.given & GIVEN_SLOPES) ? element_of(a.slopes, t.sequence, r.head, 0, 0) : 0.0f;
  r.word = (t.given & GIVEN_DROPOUT) ? row_word(a.settings, t.sequence, r.head, r.query) : 0u;
  return r;
}

// Only the first split counts it.
template <typename A>
inline float sink_of(const thread A& a, const thread Task& t, const thread Row& r) {
  const bool has_sink = (t.given & GIVEN_SINKS) && r.exists && t.split == 0;
  return has_sink ? element_of(a.sinks, t.sequence, r.head, 0, 0) : -INFINITY;
}

template <typename A>
inline long query_start(const thread A& a, const thread Task& t, int head, int query) {
  return start_of(a.q, t.batch, head, t.first_token + query);
}

// Four columns of a row's query, times the scale.
template <typename A>
inline void read_query(thread float* into, const thread A& a, const thread Task& t,
                       const thread Row& r, int column) {
  read_columns<4>(into, a.q, query_start(a, t, r.head, r.query), column, r.exists ? t.head_dim : 0);
  UNROLLED for (int i = 0; i < 4; ++i) into[i] *= t.scale;
}

// Keys

// The key at an entry. A repeat, or an index that means no key, gives `stop_key`, which is hidden.
template <typename A>
inline int key_at(const thread A& a, const thread Task& t, int entry) {
  if (!(t.given & GIVEN_INDICES)) return entry;
  if (entry >= t.stop_entry) return t.stop_key;
  const int token = t.first_token + t.first_row / t.group;
  const int key = element_of(a.indices, t.batch, t.kv_head, token, entry);
  const bool is_new =
      entry == 0 || key != element_of(a.indices, t.batch, t.kv_head, token, entry - 1);
  return is_new && key >= t.first_key && key < t.stop_key ? key : t.stop_key;
}

// Past the task's last key, this is that key's slot, so no other sequence's memory is ever read.
template <typename A>
inline Slot slot_of(const thread A& a, const thread Task& t, int key) {
  const int held = metal::min(key, t.stop_key - 1) + t.first_slot;
  if (t.page_size == 0) return Slot{t.batch, held};
  const int page = a.tables[t.table_start + held / t.page_size], within = held % t.page_size;
  return t.is_pool ? Slot{0, page * t.page_size + within} : Slot{page, within};
}

template <typename E>
inline long slot_start(const thread View<E>& x, const thread Task& t, Slot slot) {
  return start_of(x, slot.batch, t.kv_head, slot.token);
}

// What a slot's codes must be multiplied by.
inline float scale_of(const thread View<float>& scales, const thread Task& t, Slot slot) {
  return (t.given & GIVEN_SCALES) ? scales.data[slot_start(scales, t, slot)] : 1.0f;
}

// Output. The last launch writes it, and any other leaves partial sums.

inline long index_of(const thread Task& t, const thread Row& r) {
  return (long(t.batch) * t.kv_heads * t.group + r.head) * t.tokens + t.first_token + r.query;
}

inline long partial_of(const thread Task& t, const thread Row& r) {
  const long row = long(r.query) * t.kv_heads * t.group + r.head;
  return (t.first_partial + row * t.splits + t.split) * (t.value_dim + 2);
}

template <typename T, typename KV>
inline void write_sum(const thread Arrays<T, KV>& a, const thread Task& t, const thread Row& r,
                      int column, float sum, float row_sum) {
  if (!r.exists || column >= t.value_dim) return;
  if (t.is_last) {
    a.out[index_of(t, r) * t.value_dim + column] = static_cast<T>(mean_of(sum, row_sum));
  } else {
    a.partials[partial_of(t, r) + column] = sum;
  }
}

template <typename A>
inline void write_total(const thread A& a, const thread Task& t, const thread Row& r, float row_max,
                        float row_sum) {
  if (!r.exists || t.first_column != 0) return;
  if (t.is_last) {
    write_lse(a.plan, a.lse, index_of(t, r), row_max, row_sum);
  } else {
    a.partials[partial_of(t, r) + t.value_dim] = row_max;
    a.partials[partial_of(t, r) + t.value_dim + 1] = row_sum;
  }
}

}  // namespace anyattn
