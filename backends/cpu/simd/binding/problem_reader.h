// Reads an attention call from Python. It trusts none of the arguments: every size, length and page
// number is checked against the buffers here, and copied, before the GIL is released.
#pragma once

#include "buffers.h"

namespace anyattn {

// How to run a call. These are the first arguments of every function.
struct Runner {
  int build, threads, interruptible;
};

enum class Pass { kForward, kJvp, kVjp };

struct Arguments {
  Runner runner;
  PyObject *q, *k, *v, *out, *lse;
  int q_dtype, kv_dtype;
  float scale, softcap;
  long long left, right;
  PyObject *mask, *bias, *extra_bias;
  int bias_dtype, extra_bias_dtype;
  PyObject *slopes, *sinks, *q_offset, *q_lengths, *kv_lengths, *table, *starts;
  long long page_size, keys;
  PyObject *k_scales, *v_scales, *key_positions;
  // Only for the derivatives.
  PyObject *dq, *dk, *dv, *d_out, *d_sinks;
  long long first_head;
};

class ProblemReader {
 public:
  ProblemReader(const Arguments& arguments, Buffers& buffers) : a_(arguments), buffers_(buffers) {}

  Problem read(Pass pass) {
    read_operands();
    read_results(pass);
    read_score_options();
    read_sequences();
    if (is_paged()) read_pages();
    if (a_.key_positions != Py_None) read_key_positions();
    if (pass != Pass::kForward) read_derivatives(pass);
    return std::move(p_);
  }

 private:
  bool is_paged() const { return a_.table != Py_None; }

  void read_operands() {
    const Dtype dtype = float_dtype(a_.q_dtype, Dtype::kBFloat16);
    const Py_buffer& q = buffers_.get("q", a_.q, item_size(dtype), {kAny, kAny, kAny, kAny});
    p_.q = view_of(q, dtype);
    p_.batch = q.shape[0], q_heads_ = q.shape[1], p_.queries = q.shape[2], p_.head_dim = q.shape[3];

    const bool has_codes = a_.kv_dtype == static_cast<int>(Dtype::kInt8) ||
                           a_.kv_dtype == static_cast<int>(Dtype::kFloat8);
    const Dtype kv_dtype = float_dtype(a_.kv_dtype, has_codes ? Dtype::kFloat8 : Dtype::kBFloat16);
    const auto get = [&](const char* name, PyObject* x, int64_t heads, int64_t slots, int64_t dim) {
      const int size = item_size(kv_dtype);
      return is_paged() ? &buffers_.get(name, x, size, {heads, slots, dim})
                        : &buffers_.get(name, x, size, {p_.batch, heads, slots, dim});
    };
    const Py_buffer& k = *get("k", a_.k, kAny, kAny, p_.head_dim);
    p_.kv_heads = k.shape[k.ndim - 3], slots_ = k.shape[k.ndim - 2];
    const Py_buffer& v = *get("v", a_.v, p_.kv_heads, slots_, kAny);
    p_.k = view_of(k, kv_dtype, is_paged());
    p_.v = view_of(v, kv_dtype, is_paged());
    p_.value_dim = v.shape[v.ndim - 1];
    if (has_codes) {
      require(is_paged(), "k", "holds codes, but is no pool");
      const auto scales = [&](const char* name, PyObject* x) {
        return view_of(buffers_.get(name, x, 4, {p_.kv_heads, slots_, 1}), Dtype::kFloat32, 1);
      };
      p_.k_scales = scales("k_scales", a_.k_scales);
      p_.v_scales = scales("v_scales", a_.v_scales);
    }
    p_.keys = a_.keys;
    require(p_.keys >= 0 && p_.keys <= slots_, "keys", "is out of range");
    require(p_.kv_heads > 0 && q_heads_ % p_.kv_heads == 0, "k", "has the wrong number of heads");
    p_.group = q_heads_ / p_.kv_heads;
    if (p_.head_dim >= kMaxDim || p_.value_dim >= kMaxDim || q_heads_ >= kMaxDim ||
        (p_.batch + 1.0) * (q_heads_ + 1.0) * (p_.queries + 1.0) > kMaxCount)
      throw std::bad_alloc();
  }

  // An array with q's dtype.
  View like(const char* name, PyObject* x, std::initializer_list<int64_t> shape, bool written) {
    const Dtype dtype = p_.q.dtype;
    const int flags = written ? kWritable : PyBUF_STRIDES;
    return view_of(buffers_.get(name, x, item_size(dtype), shape, false, flags), dtype);
  }

  View per_row(const char* name, PyObject* x, bool written) {
    const int flags = written ? kWritable : PyBUF_STRIDES;
    return view_of(buffers_.get(name, x, 4, {p_.batch, q_heads_, p_.queries}, false, flags),
                   Dtype::kFloat32);
  }

  void read_results(Pass pass) {
    const bool written = pass != Pass::kVjp;
    p_.out = like("out", a_.out, {p_.batch, q_heads_, p_.queries, p_.value_dim}, written);
    if (a_.lse != Py_None || !written) p_.lse = per_row("lse", a_.lse, written);
  }

  void read_derivatives(Pass pass) {
    require(!is_paged(), "table", "is given, but derivatives take no pages");
    const bool is_vjp = pass == Pass::kVjp;
    p_.dq = like("dq", a_.dq, {p_.batch, q_heads_, p_.queries, p_.head_dim}, is_vjp);
    p_.d_out = like("d_out", a_.d_out, {p_.batch, q_heads_, p_.queries, p_.value_dim}, !is_vjp);
    if (!is_vjp) {
      p_.dk = like("dk", a_.dk, {p_.batch, p_.kv_heads, p_.keys, p_.head_dim}, false);
      p_.dv = like("dv", a_.dv, {p_.batch, p_.kv_heads, p_.keys, p_.value_dim}, false);
      return;
    }
    const auto sums = [&](const char* name, PyObject* x, int64_t heads, int64_t dim) {
      return &buffers_.get(name, x, 4, {heads, p_.keys, dim}, false, kWritable);
    };
    const Py_buffer& dk = *sums("dk", a_.dk, kAny, p_.head_dim);
    p_.first_head = a_.first_head, p_.head_count = dk.shape[0];
    require(p_.first_head >= 0 && p_.first_head <= p_.batch * p_.kv_heads - p_.head_count,
            "first_head", "is out of range");
    p_.dk = view_of(dk, Dtype::kFloat32, 1);
    p_.dv = view_of(*sums("dv", a_.dv, p_.head_count, p_.value_dim), Dtype::kFloat32, 1);
    if (!p_.sinks.empty()) p_.d_sinks = per_row("d_sinks", a_.d_sinks, true);
  }

  View over_scores(const char* name, PyObject* object, Dtype dtype) {
    if (object == Py_None) return {};
    const auto shape = {p_.batch, q_heads_, p_.queries, p_.keys};
    return view_of(buffers_.get(name, object, item_size(dtype), shape, true), dtype);
  }

  std::vector<float> per_head(const char* name, PyObject* object, int64_t rows) {
    if (object == Py_None) return {};
    const View view =
        view_of(buffers_.get(name, object, 4, {rows, q_heads_}, true), Dtype::kFloat32);
    std::vector<float> values(rows * q_heads_);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = item<float>(view, i / q_heads_, i % q_heads_);
    return values;
  }

  void read_score_options() {
    p_.scale = a_.scale;
    p_.softcap = a_.softcap;
    p_.left = a_.left < 0 ? kUnbounded : std::min<int64_t>(a_.left, kUnbounded);
    p_.right = a_.right < 0 ? kUnbounded : std::min<int64_t>(a_.right, kUnbounded);
    p_.mask = over_scores("mask", a_.mask, Dtype::kBool);
    p_.bias = over_scores("bias", a_.bias, float_dtype(a_.bias_dtype, Dtype::kFloat64));
    p_.extra_bias =
        over_scores("extra_bias", a_.extra_bias, float_dtype(a_.extra_bias_dtype, Dtype::kFloat64));
    p_.slopes = per_head("slopes", a_.slopes, p_.batch);
    p_.sinks = per_head("sinks", a_.sinks, 1);
  }

  // Sets one field of every sequence, if the argument is given.
  void read_field(const char* name, PyObject* object, int64_t Sequence::* field, int64_t low,
                  int64_t high) {
    if (object == Py_None) return;
    const View view = view_of(buffers_.get(name, object, 8, {p_.batch}), Dtype{});
    for (int64_t b = 0; b < p_.batch; ++b) {
      const int64_t value = p_.sequences[b].*field = item<int64_t>(view, b);
      require(value >= low && value <= high, name, "is out of range");
    }
  }

  void read_sequences() {
    p_.sequences.assign(p_.batch, {p_.queries, p_.keys, 0, 0});
    read_field("q_lengths", a_.q_lengths, &Sequence::queries, 0, p_.queries);
    read_field("kv_lengths", a_.kv_lengths, &Sequence::keys, 0, p_.keys);
    for (Sequence& sequence : p_.sequences) sequence.offset = sequence.keys - sequence.queries;
    read_field("q_offset", a_.q_offset, &Sequence::offset, -kMaxCount, kMaxCount);
  }

  void read_key_positions() {
    const Py_buffer& buffer =
        buffers_.get("key_positions", a_.key_positions, 8, {p_.batch, p_.keys});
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
    const int64_t page_size = a_.page_size;
    require(page_size >= kTileKeys && page_size < kMaxDim && (page_size & (page_size - 1)) == 0,
            "page_size", "is not a power of two, of at least a tile");
    p_.page_shift = __builtin_ctzll(page_size);
    read_field("starts", a_.starts, &Sequence::first_slot, 0, page_size - 1);
    const Py_buffer& buffer = buffers_.get("table", a_.table, 4, {p_.batch, kAny});
    const View table = view_of(buffer, Dtype{});
    p_.table_width = buffer.shape[1];
    p_.table.resize(buffer.len / 4);
    const int64_t pool_pages = slots_ / page_size;
    for (int64_t b = 0; b < p_.batch; ++b) {
      const int64_t pages = ceil_div(p_.sequences[b].first_slot + p_.sequences[b].keys, page_size);
      require(pages <= p_.table_width, "table", "is too short");
      for (int64_t i = 0; i < pages; ++i) {
        const int32_t page = p_.table[b * p_.table_width + i] = item<int32_t>(table, b, i);
        require(page >= 0 && page < pool_pages, "table", "names a page outside the pool");
      }
    }
  }

  const Arguments& a_;
  Buffers& buffers_;
  Problem p_{};
  int64_t q_heads_ = 0, slots_ = 0;
};

}  // namespace anyattn
