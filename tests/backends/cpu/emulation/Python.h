// Just enough of CPython's API to run the extension as a program of its own, under an emulator.
// Each call's arguments arrive on standard input, and its outputs leave on standard output.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string_view>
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
  int64_t integer;
  double number;
};
using PyCFunction = PyObject* (*)(PyObject*, PyObject*);
using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);
struct PyMethodDef {
  const char* name;
  PyCFunction call;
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
enum { PyModuleDef_HEAD_INIT, METH_FASTCALL, METH_KEYWORDS, METH_NOARGS, PyExc_ValueError };
enum { PyBUF_STRIDES = 1, PyBUF_C_CONTIGUOUS = 2, PyBUF_WRITABLE = 4 };

inline PyObject none;
inline std::deque<PyObject> objects;
inline std::vector<PyObject*> names, values;
#define Py_None (&none)
#define Py_RETURN_NONE return Py_None
#define PyMODINIT_FUNC PyObject*

template <class T = int64_t>
T receive() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

inline void receive_bytes(PyObject& object) {
  object.bytes.resize(receive());
  if (std::fread(object.bytes.data(), 1, object.bytes.size(), stdin) != object.bytes.size())
    std::abort();
}

// A letter says what follows: nothing, an integer, a float, a string or an array.
inline PyObject* receive_object() {
  const char kind = receive<char>();
  if (kind == 'n') return Py_None;
  PyObject& object = objects.emplace_back();
  if (kind == 'i') object.number = object.integer = receive();
  if (kind == 'f') object.number = receive<double>();
  if (kind == 's') receive_bytes(object);
  if (kind != 'a') return &object;
  const int rank = receive();
  for (int i = 0; i < 2 * rank; ++i) object.axes.push_back(receive());
  const int64_t item_size = receive(), length = receive(), first = receive();
  receive_bytes(object);
  Py_ssize_t* axes = object.axes.data();
  object.buffer = {object.bytes.data() + first, length, item_size, rank, axes, axes + rank};
  return &object;
}

inline bool PyDict_Check(PyObject*) { return false; }
inline int PyDict_Next(PyObject*, Py_ssize_t*, PyObject**, PyObject**) { return 0; }
inline Py_ssize_t PyTuple_Size(PyObject*) { return names.size(); }
inline PyObject* PyTuple_GetItem(PyObject*, Py_ssize_t index) { return names[index]; }
inline long long PyLong_AsLongLong(PyObject* object) { return object->integer; }
inline double PyFloat_AsDouble(PyObject* object) { return object->number; }
inline const char* PyUnicode_AsUTF8AndSize(PyObject* object, Py_ssize_t* size) {
  *size = object->bytes.size();
  return object->bytes.data();
}

inline int PyObject_GetBuffer(PyObject* object, Py_buffer* buffer, int flags) {
  *buffer = object->buffer;
  object->written = flags & PyBUF_WRITABLE;
  return 0;
}

inline bool PyObject_CheckBuffer(PyObject*) { return true; }
inline PyObject* PyObject_GetAttrString(PyObject*, const char*) { return nullptr; }
inline void* PyCapsule_GetPointer(PyObject*, const char*) { return nullptr; }
inline void Py_DecRef(PyObject*) {}
inline void PyErr_Clear() {}

inline void PyErr_SetString(int, const char* message) { std::fputs(message, stderr), std::abort(); }
inline void PyErr_NoMemory() { std::abort(); }
inline bool PyErr_Occurred() { return false; }
inline int PyErr_CheckSignals() { return 0; }
inline void PyBuffer_Release(Py_buffer*) {}
inline PyThreadState* PyEval_SaveThread() { return nullptr; }
inline void PyEval_RestoreThread(PyThreadState*) {}
inline PyObject* PyUnicode_FromString(const char*) { return nullptr; }

// Serves calls until the input ends. Each is its method's name, a count, and names and values.
inline PyObject* PyModule_Create(PyModuleDef* module) {
  for (;; objects.clear(), names.clear(), values.clear()) {
    const std::vector<char>& name = receive_object()->bytes;
    const PyMethodDef* method = module->methods;
    while (method->name != std::string_view(name.data(), name.size())) ++method;
    const auto call = reinterpret_cast<void (*)()>(method->call);
    for (int64_t count = receive(); count; --count)
      names.push_back(receive_object()), values.push_back(receive_object());
    reinterpret_cast<FastCall>(call)(nullptr, values.data(), 0, Py_None);
    for (const PyObject* array : values) {
      std::fputc(array->written, stdout);
      if (array->written) std::fwrite(array->bytes.data(), 1, array->bytes.size(), stdout);
    }
    std::fflush(stdout);
  }
}

PyObject* PyInit__simd();
// Weak, since several files include this one.
__attribute__((weak)) int main() { PyInit__simd(); }
