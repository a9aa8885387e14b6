// Python's buffers, checked before any kernel sees them.
#pragma once

#include <Python.h>

#include <array>
#include <new>
#include <stdexcept>
#include <string>

#include "../problem.h"

namespace anyattn {

constexpr int64_t kAny = -1;
// Keep every product of sizes below within int64, even for broadcast arrays that take no memory.
constexpr int64_t kMaxDim = int64_t{1} << 31;
constexpr int64_t kMaxCount = int64_t{1} << 52;

constexpr int kWritable = PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE;

struct PythonError {};  // One is already set.

inline void require(bool condition, const char* name, const char* problem) {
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
  std::array<Py_buffer, 24> held_;
  size_t count_ = 0;
};

// The buffer's axes become the view's, from `first_axis` on.
inline View view_of(const Py_buffer& buffer, Dtype dtype, int first_axis = 0) {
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

inline Dtype float_dtype(int code, Dtype widest) {
  require(code >= 0 && code <= static_cast<int>(widest), "a dtype", "is not supported");
  return static_cast<Dtype>(code);
}

}  // namespace anyattn
