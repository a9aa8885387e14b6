// Just enough of CPython's API to run the extension as a program of its own, under an emulator.
// Each call's arguments arrive on standard input, and its outputs leave on standard output.
#pragma once

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

using Py_ssize_t = int64_t;
struct PyThreadState;
struct Py_buffer {
  void* buf;
  Py_ssize_t len, itemsize;
  int ndim;
  Py_ssize_t *shape, *strides;
};
struct PyObject {
  Py_buffer buffer;
  std::vector<Py_ssize_t> axes;
  std::vector<char> bytes;
  bool written;
};
struct PyMethodDef {
  const char* name;
  PyObject* (*call)(PyObject*, PyObject*);
  int flags;
  const char* doc;
};
struct PyModuleDef {
  int head;
  const char *name, *doc;
  int size;
  PyMethodDef* methods;
  int slots, traverse, clear, free;
};
enum { PyModuleDef_HEAD_INIT, METH_VARARGS, METH_NOARGS, PyExc_ValueError };
enum { PyBUF_STRIDES = 1, PyBUF_C_CONTIGUOUS = 2, PyBUF_WRITABLE = 4 };

inline PyObject none;
inline std::deque<PyObject> arrays;
#define Py_None (&none)
#define Py_RETURN_NONE return Py_None
#define PyMODINIT_FUNC PyObject*

template <class T = int64_t>
T receive() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

inline PyObject* receive_array() {
  const int rank = receive();
  if (rank < 0) return Py_None;
  PyObject& array = arrays.emplace_back();
  for (int i = 0; i < 2 * rank; ++i) array.axes.push_back(receive());
  const int64_t item_size = receive(), length = receive(), first = receive();
  array.bytes.resize(receive());
  if (std::fread(array.bytes.data(), 1, array.bytes.size(), stdin) != array.bytes.size())
    std::abort();
  array.buffer = {array.bytes.data() + first, length, item_size, rank, &array.axes[0],
                  &array.axes[rank]};
  return &array;
}

inline int PyArg_ParseTuple(PyObject*, const char* format, ...) {
  va_list targets;
  va_start(targets, format);
  for (; *format; ++format) {
    if (*format == 'O')
      *va_arg(targets, PyObject**) = receive_array();
    else if (*format == 'f')
      *va_arg(targets, float*) = receive<double>();
    else if (*format == 'L')
      *va_arg(targets, long long*) = receive();
    else
      *va_arg(targets, int*) = receive();
  }
  va_end(targets);
  return 1;
}

inline int PyObject_GetBuffer(PyObject* object, Py_buffer* buffer, int flags) {
  *buffer = object->buffer;
  object->written = flags & PyBUF_WRITABLE;
  return 0;
}

inline void PyErr_SetString(int, const char* message) { std::fputs(message, stderr), std::abort(); }
inline void PyErr_NoMemory() { std::abort(); }
inline bool PyErr_Occurred() { return false; }
inline int PyErr_CheckSignals() { return 0; }
inline void PyBuffer_Release(Py_buffer*) {}
inline PyThreadState* PyEval_SaveThread() { return nullptr; }
inline void PyEval_RestoreThread(PyThreadState*) {}
inline PyObject* PyUnicode_FromString(const char*) { return nullptr; }

// Serves calls until the input ends. Each starts with its method's number.
inline PyObject* PyModule_Create(PyModuleDef* module) {
  for (;; arrays.clear()) {
    module->methods[receive()].call(nullptr, nullptr);
    for (const PyObject& array : arrays) {
      std::fputc(array.written, stdout);
      if (array.written) std::fwrite(array.bytes.data(), 1, array.bytes.size(), stdout);
    }
    std::fflush(stdout);
  }
}

PyObject* PyInit__simd();
int main() { PyInit__simd(); }
