// The arguments of a call from Python, which all come by name.
#pragma once

#include <Python.h>

#include <string_view>

#include "buffers.h"

namespace anyattn {

class Arguments {
 public:
  // As METH_FASTCALL | METH_KEYWORDS gives them: keywords, which may follow one dictionary of the
  // arguments that a bound kernel always gives.
  Arguments(PyObject* const* values, Py_ssize_t positional, PyObject* names) {
    require(positional == 0 || (positional == 1 && PyDict_Check(values[0])), "every argument",
            "must have a name");
    if (positional) {
      PyObject *name, *value;
      for (Py_ssize_t place = 0; PyDict_Next(values[0], &place, &name, &value);) add(name, value);
    }
    for (Py_ssize_t i = 0, count = names ? PyTuple_Size(names) : 0; i < count; ++i)
      add(PyTuple_GetItem(names, i), values[positional + i]);
  }

  // None if it wasn't given.
  PyObject* object(std::string_view name) {
    if (!(given_ & bit_of(name))) return Py_None;
    for (int i = 0; i < count_; ++i)
      if (names_[i] == name) return unread_ &= ~(uint64_t{1} << i), values_[i];
    return Py_None;
  }
  bool has(std::string_view name) { return object(name) != Py_None; }

  int64_t integer(const char* name) { return checked(PyLong_AsLongLong(required(name))); }
  int64_t integer(const char* name, int64_t absent) { return has(name) ? integer(name) : absent; }
  float number(const char* name) { return checked(PyFloat_AsDouble(required(name))); }
  float number(const char* name, float absent) { return has(name) ? number(name) : absent; }

  std::string_view text(const char* name) { return text_of(required(name)); }

  // The place of a string among `choices`.
  template <size_t N>
  int choice(const char* name, const std::string_view (&choices)[N]) {
    const size_t index = std::find(choices, choices + N, text(name)) - choices;
    require(index < N, name, "is not supported");
    return static_cast<int>(index);
  }

  // A dtype up to `last` in the order of `Dtype`. Bool is never named.
  Dtype dtype(const char* name, Dtype last) {
    const auto dtype = static_cast<Dtype>(choice(name, kDtypeNames));
    require(dtype <= last, name, "is not supported");
    return dtype;
  }

  // An option that nothing has read would be silently ignored.
  void expect_all_read() const {
    for (int i = 0; i < count_; ++i)
      if (unread_ >> i & 1)
        throw std::invalid_argument(std::string(names_[i]) + " has no meaning in this call");
  }

 private:
  static constexpr int kMaxArguments = 60;

  // Most options are absent from most calls, and this finds that out without a search.
  static constexpr uint64_t bit_of(std::string_view name) {
    return name.empty() ? 1 : uint64_t{1} << (name.size() * 7 + name[0]) % 64;
  }

  void add(PyObject* name, PyObject* value) {
    if (value == Py_None) return;
    require(count_ < kMaxArguments, "the call", "has too many arguments");
    names_[count_] = text_of(name), values_[count_] = value;
    given_ |= bit_of(names_[count_++]);
  }

  PyObject* required(const char* name) {
    PyObject* value = object(name);
    require(value != Py_None, name, "is missing");
    return value;
  }

  template <class T>
  static T checked(T value) {
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    return value;
  }

  static std::string_view text_of(PyObject* text) {
    Py_ssize_t size;
    const char* bytes = PyUnicode_AsUTF8AndSize(text, &size);
    if (!bytes) throw PythonError{};
    return {bytes, static_cast<size_t>(size)};
  }

  PyObject* values_[kMaxArguments];
  std::string_view names_[kMaxArguments];
  int count_ = 0;
  uint64_t given_ = 0;  // the `bit_of` each name
  uint64_t unread_ = ~uint64_t{0};
};

}  // namespace anyattn
