// The Python entry point. It trusts none of its arguments: every size, length and page number is
// checked against the buffers here, and copied, before the GIL is released.
#include <Python.h>

#include <array>
#include <new>
#include <stdexcept>
#include <string>

#include "builds.h"

namespace anyattn {
namespace {

const std::vector<const Build*> builds = usable_builds();

constexpr int64_t kAny = -1;
// Keep every product of sizes below within int64, even for broadcast arrays that take no memory.
constexpr int64_t kMaxDim = int64_t{1} << 31;
constexpr int64_t kMaxCount = int64_t{1} << 52;

struct PythonError {};  // One is already set.

void require(bool condition, const char* name, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + problem);
}

// The buffers that one call holds. They are released by hand and not by a destructor, which would
// run without the GIL when the interpreter's exit unwinds a daemon thread.
class Buffers {
 public:
  // `shape` is what each axis must measure, or kAny. With `broadcasts`, 1 will do too.
  const Py_buffer& get(const char* name, PyObject* object, int item_bytes,
                       std::initializer_list<int64_t> shape, bool broadcasts = false,
                       int flags = PyBUF_STRIDES) {
    Py_buffer& buffer = held_.at(count_);
    if (PyObject_GetBuffer(object, &buffer, flags) < 0) throw PythonError{};
    ++count_;
    require(buffer.itemsize == item_bytes, name, "has the wrong item size");
    require(buffer.ndim == static_cast<int>(shape.size()) && buffer.strides, name,
            "has the wrong rank");
    const Py_ssize_t* size = buffer.shape;
    for (const int64_t expected : shape) {
      require(expected == kAny || *size == expected || (broadcasts && *size == 1), name,
              "has the wrong shape");
      require(*size++ <= kMaxCount, name, "is too long");
    }
    return buffer;
  }

  void release() {
    while (count_) PyBuffer_Release(&held_[--count_]);
  }

 private:
  std::array<Py_buffer, 20> held_;
  size_t count_ = 0;
};

// The buffer's axes become the view's, from `first_axis` on.
View view_of(const Py_buffer& buffer, Dtype dtype, int first_axis = 0) {
  View view{static_cast<char*>(buffer.buf), dtype};
  for (int axis = 0; axis < buffer.ndim; ++axis)
    view.strides[first_axis + axis] = buffer.shape[axis] == 1 ? 0 : buffer.strides[axis];
  return view;
}

template <class T>
T item(const View& view, int64_t row, int64_t column = 0) {
  T value;
  std::memcpy(&value, view.at(row, column, 0), sizeof value);
  return value;
}

Dtype float_dtype(int code, Dtype widest) {
  require(code >= 0 && code <= static_cast<int>(widest), "a dtype", "is not supported");
  return static_cast<Dtype>(code);
}

struct Arguments {
  int build, threads, interruptible;
  PyObject *q, *k, *v, *out, *lse;
  int q_dtype, kv_dtype;
  float scale, softcap;
  long long left, right;
  PyObject *mask, *bias, *extra_bias;
  int bias_dtype, extra_bias_dtype;
  PyObject *slopes, *sinks, *q_offset, *q_lengths, *kv_lengths, *table, *starts;
  long long page_size, keys;
  PyObject *k_scales, *v_scales, *key_positions;
};

class ProblemReader {
 public:
  ProblemReader(const Arguments& arguments, Buffers& buffers) : a_(arguments), buffers_(buffers) {}

  Problem read() {
    read_operands();
    read_score_options();
    read_sequences();
    if (is_paged()) read_pages();
    if (a_.key_positions != Py_None) read_key_positions();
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

    const int writable = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE;
    p_.out = view_of(buffers_.get("out", a_.out, item_size(dtype),
                                  {p_.batch, q_heads_, p_.queries, p_.value_dim}, false, writable),
                     dtype);
    if (a_.lse != Py_None)
      p_.lse =
          view_of(buffers_.get("lse", a_.lse, 4, {p_.batch, q_heads_, p_.queries}, false, writable),
                  Dtype::kFloat32);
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

void attend_without_gil(const Problem& problem, const Arguments& a) {
  PyThreadState* state = PyEval_SaveThread();
  const auto signal_raised = [&] {
    PyEval_RestoreThread(state);
    const bool raised = PyErr_CheckSignals() < 0;
    state = PyEval_SaveThread();
    return raised;
  };
  bool finished;
  try {
    const InterruptCheck check = a.interruptible ? InterruptCheck(signal_raised) : nullptr;
    finished = attend(problem, *builds[a.build], a.threads, check);
  } catch (const std::bad_alloc&) {
    PyEval_RestoreThread(state);
    throw;
  }
  PyEval_RestoreThread(state);
  if (!finished) throw PythonError{};
}

PyObject* attention(PyObject*, PyObject* args) {
  Arguments a;
  if (!PyArg_ParseTuple(args, "iipOOOOOiiffLLOOiOiOOOOOOOLLOOO", &a.build, &a.threads,
                        &a.interruptible, &a.q, &a.k, &a.v, &a.out, &a.lse, &a.q_dtype, &a.kv_dtype,
                        &a.scale, &a.softcap, &a.left, &a.right, &a.mask, &a.bias, &a.bias_dtype,
                        &a.extra_bias, &a.extra_bias_dtype, &a.slopes, &a.sinks, &a.q_offset,
                        &a.q_lengths, &a.kv_lengths, &a.table, &a.starts, &a.page_size, &a.keys,
                        &a.k_scales, &a.v_scales, &a.key_positions))
    return nullptr;
  Buffers buffers;
  try {
    require(a.build >= 0 && static_cast<size_t>(a.build) < builds.size(), "build",
            "is out of range");
    require(a.threads >= 1 && a.threads <= 1024, "threads", "is out of range");
    attend_without_gil(ProblemReader(a, buffers).read(), a);
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::length_error&) {
    PyErr_NoMemory();
  } catch (const PythonError&) {
  }
  buffers.release();
  if (PyErr_Occurred()) return nullptr;
  Py_RETURN_NONE;
}

PyObject* build_names(PyObject*, PyObject*) {
  std::string names;
  for (const Build* build : builds) names += std::string(build->name) + " ";
  return PyUnicode_FromString(names.c_str());
}

PyMethodDef methods[] = {
    {"attention", attention, METH_VARARGS, "Fills out and lse. fused.py shows the arguments."},
    {"builds", build_names, METH_NOARGS, "The usable builds, the fastest first, between spaces."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_simd", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace anyattn

PyMODINIT_FUNC PyInit__simd() { return PyModule_Create(&anyattn::module); }
