// Reads an attention call from Python. It trusts none of the arguments: every size, length and page
// number is checked against the buffers here, and copied, before the GIL is released.
#pragma once

#include "../problem.h"
#include "arguments.h"
#include "mod_reader.h"

namespace anyattn {

enum class Pass { kForward, kJvp, kVjp, kMass };

class ProblemReader {
 public:
  ProblemReader(Arguments& arguments, Buffers& buffers) : a_(arguments), buffers_(buffers) {}

  Problem read(Pass pass) {
    read_queries();
    read_keys_and_values(pass != Pass::kMass);
    read_sequences();
    read_results(pass);
    if (pass == Pass::kForward) p_.is_invariant = a_.integer("is_invariant", false);
    read_score_options();
    if (is_paged()) read_table();
    if (a_.has("key_positions")) read_key_positions();
    if (p_.k_scales && a_.has("key_centers")) read_key_centers();
    if (a_.has("key_range")) read_key_ranges();
    if (a_.has("block_mask")) read_block_mask();
    if (pass != Pass::kMass && a_.has("threshold")) read_dropout();
    if (a_.has("key_indices")) read_key_indices();
    if (a_.has("mod_steps"))
      p_.mods =
          ModReader(a_, buffers_).read(sequence_count(), pass == Pass::kVjp, pass == Pass::kJvp);
    if (pass == Pass::kJvp || pass == Pass::kVjp) read_derivatives(pass);
    for (int64_t j = 0; j < std::min<int64_t>(kTileKeys, p_.keys); ++j)
      p_.k_offsets[j] = j * p_.k.strides[2], p_.v_offsets[j] = j * p_.v.strides[2];
    return std::move(p_);
  }

 private:
  bool is_paged() const { return p_.page_size != 0; }
  int64_t sequence_count() const { return static_cast<int64_t>(p_.sequences.size()); }

  const Py_buffer& get(const char* name, int item_bytes, std::initializer_list<int64_t> shape,
                       bool broadcasts = false, int flags = PyBUF_STRIDES) {
    return buffers_.get(name, a_.object(name), item_bytes, shape, broadcasts, flags);
  }

  void read_queries() {
    const Dtype dtype = a_.dtype("q_dtype", Dtype::kBFloat16);
    const Py_buffer& q = get("q", item_size(dtype), {kAny, kAny, kAny, kAny});
    p_.q = view_of(q, dtype);
    p_.batch = q.shape[0], q_heads_ = q.shape[1], p_.queries = q.shape[2], p_.head_dim = q.shape[3];
    p_.is_packed = a_.integer("is_packed", false);
    require(!p_.is_packed || p_.batch == 1, "q", "is packed, but its batch isn't 1");
  }

  // K and V are [B, Hkv, S, D]. With a table they are the caller's [pages, Hkv, page_size, D], or
  // with `page_size` too, a cache's pool [Hkv, slots, D].
  void read_keys_and_values(bool has_values) {
    const Dtype dtype = a_.dtype("kv_dtype", Dtype::kFloat8);
    const bool has_table = a_.has("table"), is_pool = has_table && a_.has("page_size");
    int64_t lines = has_table ? kAny : p_.batch, heads = kAny, slots = kAny;
    if (is_pool) {
      p_.page_size = a_.integer("page_size");
      require(p_.page_size > 0 && p_.page_size < kMaxDim, "page_size", "is out of range");
    }
    // The first array settles the sizes that the others must have.
    const auto read = [&](const char* name, Dtype own, int64_t& dim) {
      const Py_buffer& x = is_pool ? get(name, item_size(own), {heads, slots, dim})
                                   : get(name, item_size(own), {lines, heads, slots, dim});
      heads = x.shape[x.ndim - 3], slots = x.shape[x.ndim - 2], dim = x.shape[x.ndim - 1];
      lines = is_pool ? slots / p_.page_size : x.shape[0];
      View view = view_of(x, own, is_pool);
      if (is_pool && lines) view.strides[0] = p_.page_size * view.strides[2];
      return view;
    };
    int64_t items = items_of(dtype, p_.head_dim);
    p_.k = read("k", dtype, items);
    if (has_values) {
      const Dtype own = is_code(dtype) ? a_.dtype("v_codec", Dtype::kFloat8) : dtype;
      require(is_code(own) == is_code(dtype), "v_codec", "is not supported");
      if (is_code(dtype)) p_.value_dim = bounded("value_dim", 0, kMaxDim);
      p_.v = read("v", own, items = is_code(dtype) ? items_of(own, p_.value_dim) : kAny);
      if (!is_code(dtype)) p_.value_dim = items;
    }
    if (is_code(dtype)) {
      require(is_pool, "k", "holds codes, but is no pool");
      require(p_.page_size % kTileKeys == 0, "page_size", "of codes is not a number of tiles");
      int64_t one = 1;
      p_.k_scales = read("k_scales", Dtype::kFloat32, one);
      if (has_values) p_.v_scales = read("v_scales", Dtype::kFloat32, one);
    }
    if (has_table && !is_pool) {
      require(slots > 0, "k", "has pages of no size");
      p_.page_size = slots;
    }
    pages_ = lines;
    p_.keys = a_.integer("keys");
    require(p_.keys >= 0 && p_.keys <= (has_table ? kMaxCount : slots), "keys", "is out of range");
    require(heads > 0 && q_heads_ % heads == 0, "k", "has the wrong number of heads");
    p_.kv_heads = heads, p_.group = q_heads_ / heads;
    if (p_.head_dim >= kMaxDim || p_.value_dim >= kMaxDim || q_heads_ >= kMaxDim ||
        (p_.batch + 1.0) * (q_heads_ + 1.0) * (p_.queries + 1.0) > kMaxCount)
      throw std::bad_alloc();
    p_.head_count = p_.group ? p_.batch * heads : 0;
  }

  // An array with q's dtype. Results are written a whole row at a time.
  View like(const char* name, std::initializer_list<int64_t> shape, bool written) {
    const Dtype dtype = p_.q.dtype;
    const int flags = written ? PyBUF_STRIDES | PyBUF_WRITABLE : PyBUF_STRIDES;
    const Py_buffer& x = get(name, item_size(dtype), shape, false, flags);
    require(!written || !x.len || x.shape[3] <= 1 || x.strides[3] == x.itemsize, name,
            "has rows whose items lie apart");
    return view_of(x, dtype);
  }

  View per_row(const char* name, bool written) {
    const int flags = written ? kWritable : PyBUF_STRIDES;
    return view_of(get(name, 4, {p_.batch, q_heads_, p_.queries}, false, flags), Dtype::kFloat32);
  }

  void read_results(Pass pass) {
    if (pass == Pass::kMass) {
      const auto shape = {is_paged() ? sequence_count() : p_.batch, p_.kv_heads, p_.keys};
      p_.mass = view_of(get("mass", 4, shape, false, kWritable), Dtype::kFloat32);
      return;
    }
    const bool written = pass != Pass::kVjp;
    p_.out = like("out", {p_.batch, q_heads_, p_.queries, p_.value_dim}, written);
    if (written && (p_.wants_max = a_.integer("wants_max", false)))
      p_.lse = view_of(get("lse", 4, {p_.batch, q_heads_, p_.queries, 2}, false, kWritable),
                       Dtype::kFloat32);
    else if (a_.has("lse") || !written)
      p_.lse = per_row("lse", written);
  }

  void read_derivatives(Pass pass) {
    require(!is_paged(), "table", "is given, but derivatives take no pages");
    const bool is_vjp = pass == Pass::kVjp;
    p_.dq = like("dq", {p_.batch, q_heads_, p_.queries, p_.head_dim}, is_vjp);
    p_.d_out = like("d_out", {p_.batch, q_heads_, p_.queries, p_.value_dim}, !is_vjp);
    if (!is_vjp) {
      p_.dk = like("dk", {p_.batch, p_.kv_heads, p_.keys, p_.head_dim}, false);
      p_.dv = like("dv", {p_.batch, p_.kv_heads, p_.keys, p_.value_dim}, false);
      return;
    }
    const auto sums = [&](const char* name, int64_t heads, int64_t dim) {
      const Py_buffer& buffer = get(name, 4, {heads, p_.keys, dim}, false, kWritable);
      p_.fresh_sums.emplace_back(static_cast<char*>(buffer.buf), buffer.len);
      return &buffer;
    };
    const Py_buffer& dk = *sums("dk", kAny, p_.head_dim);
    p_.first_head = a_.integer("first_head"), p_.head_count = dk.shape[0];
    require(
        p_.first_head >= 0 && p_.first_head + 0.0 + p_.head_count <= 1.0 * p_.batch * p_.kv_heads,
        "first_head", "is out of range");
    p_.dk = view_of(dk, Dtype::kFloat32, 1);
    p_.dv = view_of(*sums("dv", p_.head_count, p_.value_dim), Dtype::kFloat32, 1);
    if (a_.has("d_lse")) p_.d_lse = per_row("d_lse", false);
    if (p_.bias && a_.has("d_bias")) {
      const Py_buffer& buffer =
          get("d_bias", 4, {p_.batch, q_heads_, p_.queries, p_.keys}, true, kWritable);
      p_.d_bias = view_of(buffer, Dtype::kFloat32);
      if (p_.first_head == 0) p_.fresh_sums.emplace_back(p_.d_bias.data, buffer.len);
    }
    if (!p_.sinks.empty()) p_.d_sinks = per_row("d_sinks", true);
  }

  View over_scores(const char* name, Dtype dtype) {
    if (!a_.has(name)) return {};
    require(!p_.is_packed, name, "is given, but the sequences are packed");
    const auto shape = {p_.batch, q_heads_, p_.queries, p_.keys};
    return view_of(get(name, item_size(dtype), shape, true), dtype);
  }

  std::vector<float> per_head(const char* name, int64_t rows) {
    if (!a_.has(name)) return {};
    const View view = view_of(get(name, 4, {rows, q_heads_}, true), Dtype::kFloat32);
    std::vector<float> values(rows * q_heads_);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = item<float>(view, i / q_heads_, i % q_heads_);
    return values;
  }

  View bias(const char* name, const char* dtype_name) {
    if (!a_.has(name)) return {};
    const Dtype dtype = a_.dtype(dtype_name, Dtype::kFloat64);
    require(!is_code(dtype), dtype_name, "is not supported");
    return over_scores(name, dtype);
  }

  int64_t reach(const char* name) {
    const int64_t distance = a_.integer(name, kUnbounded);
    require(distance >= 0, name, "is out of range");
    return std::min(distance, kUnbounded);
  }

  void read_score_options() {
    p_.scale = a_.number("scale");
    p_.softcap = a_.number("softcap", 0);
    p_.left = reach("left"), p_.right = reach("right");
    p_.mask = over_scores("mask", Dtype::kBool);
    p_.bias = bias("bias", "bias_dtype");
    p_.extra_bias = bias("extra_bias", "extra_bias_dtype");
    p_.slopes = per_head("slopes", sequence_count());
    p_.sinks = per_head("sinks", 1);
  }

  // Packed sequences follow each other in q, and don't overlap in K. Others start at 0.
  void read_sequences() {
    const Py_buffer& buffer = get("sequences", 8, {p_.is_packed ? kAny : p_.batch, 6});
    const View table = view_of(buffer, Dtype{});
    if ((buffer.shape[0] + 1.0) * (q_heads_ + 1.0) > kMaxCount) throw std::bad_alloc();
    p_.sequences.reserve(buffer.shape[0]);
    const bool has_packed_keys = p_.is_packed && !is_paged();
    for (int64_t n = 0, next_query = 0, next_key = 0; n < buffer.shape[0]; ++n) {
      const auto column = [&](int index, int64_t low, int64_t high) {
        const int64_t value = item<int64_t>(table, n, index);
        require(value >= low && value <= high, "sequences", "is out of range");
        return value;
      };
      Sequence sequence;
      sequence.query_start = column(4, next_query, next_query);
      sequence.key_start = column(5, next_key, has_packed_keys ? p_.keys : 0);
      sequence.queries = column(0, 0, p_.queries - sequence.query_start);
      sequence.keys = column(1, 0, p_.keys - sequence.key_start);
      sequence.offset = column(2, -kMaxCount, kMaxCount);
      sequence.first_slot = column(3, 0, is_paged() ? p_.page_size - 1 : 0);
      p_.sequences.push_back(sequence);
      if (p_.is_packed) next_query += sequence.queries;
      if (has_packed_keys) next_key = sequence.key_start + sequence.keys;
    }
  }

  void read_key_positions() {
    const Py_buffer& buffer = get("key_positions", 8, {sequence_count(), p_.keys});
    const View view = view_of(buffer, Dtype{});
    p_.key_positions.reserve(buffer.len / 8);
    for (int64_t n = 0; n < sequence_count(); ++n) {
      Sequence& sequence = p_.sequences[n];
      sequence.first_position = p_.key_positions.size();
      p_.key_positions.resize(sequence.first_position + sequence.keys);
      int64_t* positions = p_.key_positions.data() + sequence.first_position;
      for (int64_t j = 0, last = -1; j < sequence.keys; last = positions[j++]) {
        positions[j] = item<int64_t>(view, n, j);
        require(positions[j] > last && positions[j] <= kMaxCount, "key_positions",
                "must rise from 0");
      }
    }
  }

  void read_key_centers() {
    const Py_buffer& vectors = get("key_centers", 4, {p_.kv_heads, kAny, p_.head_dim});
    const int64_t count = vectors.shape[1];
    p_.key_centers = view_of(vectors, Dtype::kFloat32, 1);
    const View keys = view_of(get("center_keys", 8, {count}), Dtype{});
    const View bounds = view_of(get("center_bounds", 8, {sequence_count() + 1}), Dtype{});
    for (int64_t n = 0; n < sequence_count(); ++n) {
      const int64_t first = item<int64_t>(bounds, n), stop = item<int64_t>(bounds, n + 1);
      require(first == static_cast<int64_t>(p_.center_keys.size()) && first < stop && stop <= count,
              "center_bounds", "must rise from 0, up to the number of centers");
      p_.sequences[n].first_center = first, p_.sequences[n].stop_center = stop;
      for (int64_t c = first; c < stop; ++c) {
        const int64_t key = item<int64_t>(keys, c);
        require(c == first ? key == 0 : key > p_.center_keys.back(), "center_keys",
                "must rise from 0 in each sequence");
        p_.center_keys.push_back(key);
      }
    }
  }

  // Any integers will do, since they are clipped to their sequence's keys.
  void read_key_ranges() {
    const View view = view_of(get("key_range", 8, {2, p_.batch, p_.queries}), Dtype{});
    p_.key_ranges.reserve(p_.batch * p_.queries);
    for (int64_t n = 0; n < sequence_count(); ++n) {
      Sequence& sequence = p_.sequences[n];
      sequence.first_range = p_.key_ranges.size();
      for (int64_t i = 0; i < sequence.queries; ++i) {
        KeyRange range;
        std::memcpy(&range.first, view.at(0, n, sequence.query_start + i), sizeof range.first);
        std::memcpy(&range.stop, view.at(1, n, sequence.query_start + i), sizeof range.stop);
        range = range.within({0, sequence.keys});
        p_.key_ranges.push_back(range.first < range.stop ? range : kNoKeys);
      }
    }
  }

  int64_t bounded(const char* name, int64_t low, int64_t high) {
    const int64_t value = a_.integer(name);
    require(value >= low && value <= high, name, "is out of range");
    return value;
  }

  void read_block_mask() {
    require(!p_.is_packed, "block_mask", "is given, but the sequences are packed");
    const int64_t queries = bounded("block_queries", 1, kMaxCount);
    const int64_t keys = bounded("block_keys", 1, kMaxCount);
    const auto shape = {p_.batch, q_heads_, ceil_div(p_.queries, queries), ceil_div(p_.keys, keys)};
    const View entries = view_of(get("block_mask", 1, shape, true), Dtype::kBool);
    p_.block_mask = {entries, entries.strides[2] ? queries : kMaxCount,
                     entries.strides[3] ? keys : kMaxCount};
  }

  // Any entries will do, since each task keeps only those among its keys.
  void read_key_indices() {
    require(!p_.mask && !p_.bias && !p_.block_mask && !p_.dropout, "key_indices",
            "is given beside a mask, a bias or dropout");
    p_.lists_keys = true, p_.has_long_indices = a_.integer("has_long_indices");
    const Py_buffer& buffer = get("key_indices", p_.has_long_indices ? 8 : 4,
                                  {p_.batch, p_.kv_heads, p_.queries, kAny}, true);
    p_.key_indices = view_of(buffer, Dtype{}), p_.list_length = buffer.shape[3];
    if (p_.list_length >= kMaxDim) throw std::bad_alloc();
  }

  void read_dropout() {
    p_.dropout.is_on = true;
    p_.dropout.row_counter = bounded("row_counter", 0, UINT32_MAX);
    p_.dropout.key_counter = bounded("key_counter", 0, UINT32_MAX);
    p_.dropout.threshold = bounded("threshold", 0, 1 << 24);
    p_.dropout.kept_scale = a_.number("kept_scale");
  }

  // Entries past a sequence's last page aren't read.
  void read_table() {
    const Py_buffer& buffer = get("table", 4, {sequence_count(), kAny});
    const View table = view_of(buffer, Dtype{});
    for (int64_t n = 0; n < sequence_count(); ++n) {
      Sequence& sequence = p_.sequences[n];
      const int64_t count = ceil_div(sequence.first_slot + sequence.keys, p_.page_size);
      require(count <= buffer.shape[1], "table", "is too short");
      sequence.first_page = p_.table.size();
      p_.table.resize(sequence.first_page + count);
      for (int64_t i = 0; i < count; ++i) {
        const int32_t page = p_.table[sequence.first_page + i] = item<int32_t>(table, n, i);
        require(page >= 0 && page < pages_, "table", "names a page outside the pool");
      }
    }
  }

  Arguments& a_;
  Buffers& buffers_;
  Problem p_{};
  int64_t q_heads_ = 0, pages_ = 0;
};

}  // namespace anyattn
