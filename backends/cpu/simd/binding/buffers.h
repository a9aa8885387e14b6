// Python's buffers, checked before any kernel sees them.
#pragma once

#include <Python.h>

#include <array>
#include <new>
#include <stdexcept>
#include <string>

#include "../views.h"
#include "dlpack.h"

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

// The buffer's axes become the view's, from `first_axis` on.
inline View view_of(const Py_buffer& buffer, Dtype dtype, int first_axis = 0) {
  View view{static_cast<char*>(buffer.buf), dtype};
  for (int axis = 0; axis < buffer.ndim; ++axis)
    view.strides[first_axis + axis] = buffer.shape[axis] == 1 ? 0 : buffer.strides[axis];
  return view;
}

// The buffers that one call holds. They are released by hand and not by a destructor, which would
// run without the GIL when the interpreter's exit unwinds a daemon thread.
class Buffers {
 public:
  // `shape` is what each axis must measure, or kAny. With `broadcasts`, 1 will do too.
  const Py_buffer& get(const char* name, PyObject* object, int item_bytes,
                       std::initializer_list<int64_t> shape, bool broadcasts = false,
                       int flags = PyBUF_STRIDES) {
    const Py_buffer& buffer = hold(name, object, item_bytes, flags);
    require(buffer.ndim == static_cast<int>(shape.size()), name, "has the wrong rank");
    const Py_ssize_t* size = buffer.shape;
    for (const int64_t expected : shape) {
      require(expected == kAny || *size == expected || (broadcasts && *size == 1), name,
              "has the wrong shape");
      ++size;
    }
    return buffer;
  }

  // A buffer of up to four axes, with axes of size 1 put in front. `shape` receives their sizes.
  View get_padded(const char* name, PyObject* object, Dtype dtype, int64_t (&shape)[4],
                  int flags = PyBUF_STRIDES) {
    const Py_buffer& buffer = hold(name, object, item_size(dtype), flags);
    require(buffer.ndim <= 4, name, "has the wrong rank");
    std::fill_n(shape, 4, 1);
    std::copy_n(buffer.shape, buffer.ndim, shape + 4 - buffer.ndim);
    return view_of(buffer, dtype, 4 - buffer.ndim);
  }

  void release() {
    while (count_) PyBuffer_Release(&held_[--count_]);
  }

 private:
  const Py_buffer& hold(const char* name, PyObject* object, int item_bytes, int flags) {
    require(object != Py_None, name, "is missing");
    Py_buffer& buffer = held_.at(count_);
    const bool may_be_strided = (flags & PyBUF_C_CONTIGUOUS) != PyBUF_C_CONTIGUOUS;
    if (may_be_strided && !PyObject_CheckBuffer(object))
      view_tensor(name, object, buffer);
    else if (PyObject_GetBuffer(object, &buffer, flags) < 0)
      throw PythonError{};
    ++count_;
    require(buffer.itemsize == item_bytes, name, "has the wrong item size");
    require(buffer.ndim == 0 || buffer.strides, name, "has no strides");
    for (int axis = 0; axis < buffer.ndim; ++axis)
      require(buffer.shape[axis] <= kMaxCount, name, "is too long");
    return buffer;
  }

  // The buffer has no owner, so releasing it does nothing. The call's arguments keep it alive.
  void view_tensor(const char* name, PyObject* object, Py_buffer& buffer) {
    dlpack::Tensor x;
    if (!dlpack::view(object, x)) {
      PyErr_Clear();
      require(false, name, "is neither a buffer nor a tensor");
    }
    require(x.device_type == dlpack::kCpu && x.data, name, "has no data on the CPU");
    require(x.rank == 4 && x.lanes == 1 && x.strides, name, "has the wrong rank");
    buffer = {};
    buffer.buf = x.data + x.byte_offset, buffer.len = buffer.itemsize = x.bits / 8, buffer.ndim = 4;
    buffer.shape = axes_[count_], buffer.strides = axes_[count_] + 4;
    for (int axis = 0; axis < 4; ++axis) {
      buffer.shape[axis] = x.shape[axis], buffer.len *= x.shape[axis];
      buffer.strides[axis] = x.strides[axis] * buffer.itemsize;
    }
  }

  std::array<Py_buffer, 32> held_;
  Py_ssize_t axes_[32][8];  // of those that view tensors
  size_t count_ = 0;
};

template <class T>
T item(const View& view, int64_t row, int64_t column = 0) {
  T value;
  std::memcpy(&value, view.at(row, column, 0), sizeof value);
  return value;
}

}  // namespace anyattn
