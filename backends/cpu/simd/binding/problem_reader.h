// Reads an attention call from Python. It trusts none of the arguments: every size, length and page
// number is checked against the buffers here, and copied, before the GIL is released.
#pragma once

#include "arguments.h"

namespace anyattn {

enum class Pass { kForward, kJvp, kVjp };

class ProblemReader {
 public:
  ProblemReader(Arguments& arguments, Buffers& buffers) : a_(arguments), buffers_(buffers) {}

  Problem read(Pass pass) {
    read_operands();
    read_results(pass);
    read_score_options();
    read_sequences();
    if (is_paged()) read_pages();
    if (a_.has("key_positions")) read_key_positions();
    if (pass != Pass::kForward) read_derivatives(pass);
    return std::move(p_);
  }

 private:
  bool is_paged() const { return a_.has("table"); }

  const Py_buffer& get(const char* name, int item_bytes, std::initializer_list<int64_t> shape,
                       bool broadcasts = false, int flags = PyBUF_STRIDES) {
    return buffers_.get(name, a_.object(name), item_bytes, shape, broadcasts, flags);
  }

  void read_operands() {
    const Dtype dtype = a_.dtype("q_dtype", Dtype::kBFloat16);
    const Py_buffer& q = get("q", item_size(dtype), {kAny, kAny, kAny, kAny});
    p_.q = view_of(q, dtype);
    p_.batch = q.shape[0], q_heads_ = q.shape[1], p_.queries = q.shape[2], p_.head_dim = q.shape[3];

    const Dtype kv_dtype = a_.dtype("kv_dtype", Dtype::kFloat8);
    const auto get_side = [&](const char* name, int64_t heads, int64_t slots, int64_t dim) {
      const int size = item_size(kv_dtype);
      return is_paged() ? &get(name, size, {heads, slots, dim})
                        : &get(name, size, {p_.batch, heads, slots, dim});
    };
    const Py_buffer& k = *get_side("k", kAny, kAny, p_.head_dim);
    p_.kv_heads = k.shape[k.ndim - 3], slots_ = k.shape[k.ndim - 2];
    const Py_buffer& v = *get_side("v", p_.kv_heads, slots_, kAny);
    p_.k = view_of(k, kv_dtype, is_paged());
    p_.v = view_of(v, kv_dtype, is_paged());
    p_.value_dim = v.shape[v.ndim - 1];
    if (is_code(kv_dtype)) {
      require(is_paged(), "k", "holds codes, but is no pool");
      const auto scales = [&](const char* name) {
        return view_of(get(name, 4, {p_.kv_heads, slots_, 1}), Dtype::kFloat32, 1);
      };
      p_.k_scales = scales("k_scales");
      p_.v_scales = scales("v_scales");
    }
    p_.keys = a_.integer("keys");
    require(p_.keys >= 0 && p_.keys <= slots_, "keys", "is out of range");
    require(p_.kv_heads > 0 && q_heads_ % p_.kv_heads == 0, "k", "has the wrong number of heads");
    p_.group = q_heads_ / p_.kv_heads;
    if (p_.head_dim >= kMaxDim || p_.value_dim >= kMaxDim || q_heads_ >= kMaxDim ||
        (p_.batch + 1.0) * (q_heads_ + 1.0) * (p_.queries + 1.0) > kMaxCount)
      throw std::bad_alloc();
  }

  // An array with q's dtype.
  View like(const char* name, std::initializer_list<int64_t> shape, bool written) {
    const Dtype dtype = p_.q.dtype;
    const int flags = written ? kWritable : PyBUF_STRIDES;
    return view_of(get(name, item_size(dtype), shape, false, flags), dtype);
  }

  View per_row(const char* name, bool written) {
    const int flags = written ? kWritable : PyBUF_STRIDES;
    return view_of(get(name, 4, {p_.batch, q_heads_, p_.queries}, false, flags), Dtype::kFloat32);
  }

  void read_results(Pass pass) {
    const bool written = pass != Pass::kVjp;
    p_.out = like("out", {p_.batch, q_heads_, p_.queries, p_.value_dim}, written);
    if (a_.has("lse") || !written) p_.lse = per_row("lse", written);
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
      return &get(name, 4, {heads, p_.keys, dim}, false, kWritable);
    };
    const Py_buffer& dk = *sums("dk", kAny, p_.head_dim);
    p_.first_head = a_.integer("first_head"), p_.head_count = dk.shape[0];
    require(p_.first_head >= 0 && p_.first_head <= p_.batch * p_.kv_heads - p_.head_count,
            "first_head", "is out of range");
    p_.dk = view_of(dk, Dtype::kFloat32, 1);
    p_.dv = view_of(*sums("dv", p_.head_count, p_.value_dim), Dtype::kFloat32, 1);
    if (a_.has("d_lse")) p_.d_lse = per_row("d_lse", false);
    if (!p_.sinks.empty()) p_.d_sinks = per_row("d_sinks", true);
  }

  View over_scores(const char* name, Dtype dtype) {
    if (!a_.has(name)) return {};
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
    p_.slopes = per_head("slopes", p_.batch);
    p_.sinks = per_head("sinks", 1);
  }

  void read_sequences() {
    const View table = view_of(get("sequences", 8, {p_.batch, 4}), Dtype{});
    p_.sequences.reserve(p_.batch);
    for (int64_t b = 0; b < p_.batch; ++b) {
      const auto column = [&](int index, int64_t low, int64_t high) {
        const int64_t value = item<int64_t>(table, b, index);
        require(value >= low && value <= high, "sequences", "is out of range");
        return value;
      };
      p_.sequences.push_back({column(0, 0, p_.queries), column(1, 0, p_.keys),
                              column(2, -kMaxCount, kMaxCount), column(3, 0, kMaxDim)});
    }
    p_.keys_in_sight = std::clamp<int64_t>(a_.integer("keys_in_sight"), 0, p_.keys);
  }

  void read_key_positions() {
    const Py_buffer& buffer = get("key_positions", 8, {p_.batch, p_.keys});
    const View view = view_of(buffer, Dtype{});
    p_.key_positions.resize(buffer.len / 8);
    for (int64_t b = 0; b < p_.batch; ++b)
      for (int64_t j = 0, last = -1; j < p_.sequences[b].keys; ++j) {
        const int64_t position = p_.key_positions[b * p_.keys + j] = item<int64_t>(view, b, j);
        require(position > last && position <= kMaxCount, "key_positions", "must rise from 0");
        last = position;
      }
  }

  void read_pages() {
    const int64_t page_size = a_.integer("page_size");
    require(page_size >= kTileKeys && page_size < kMaxDim && (page_size & (page_size - 1)) == 0,
            "page_size", "is not a power of two, of at least a tile");
    p_.page_shift = __builtin_ctzll(page_size);
    const Py_buffer& buffer = get("table", 4, {p_.batch, kAny});
    const View table = view_of(buffer, Dtype{});
    p_.table_width = buffer.shape[1];
    p_.table.resize(buffer.len / 4);
    const int64_t pool_pages = slots_ / page_size;
    for (int64_t b = 0; b < p_.batch; ++b) {
      require(p_.sequences[b].first_slot < page_size, "sequences", "starts past its first page");
      const int64_t pages = ceil_div(p_.sequences[b].first_slot + p_.sequences[b].keys, page_size);
      require(pages <= p_.table_width, "table", "is too short");
      for (int64_t i = 0; i < pages; ++i) {
        const int32_t page = p_.table[b * p_.table_width + i] = item<int32_t>(table, b, i);
        require(page >= 0 && page < pool_pages, "table", "names a page outside the pool");
      }
    }
  }

  Arguments& a_;
  Buffers& buffers_;
  Problem p_{};
  int64_t q_heads_ = 0, slots_ = 0;
};

}  // namespace anyattn
