// What the Python entry points share.
#pragma once

#include "../builds.h"
#include "arguments.h"

namespace anyattn {

std::vector<PyMethodDef> layer_methods();
std::vector<PyMethodDef> recurrent_methods();

// Calls work(build, threads, interrupted), which returns false if it was interrupted.
template <class AnyBuild, class Work>
void without_gil(Arguments& a, AnyBuild UsableBuild::* part, Work work) {
  const std::vector<UsableBuild>& builds = usable_builds();
  const int64_t build = a.integer("build"), threads = a.integer("threads");
  const bool interruptible = a.integer("interruptible", false);
  require(build >= 0 && static_cast<size_t>(build) < builds.size(), "build", "is out of range");
  require(threads >= 1 && threads <= 1024, "threads", "is out of range");
  a.expect_all_read();
  PyThreadState* state = PyEval_SaveThread();
  const auto signal_raised = [&] {
    PyEval_RestoreThread(state);
    const bool raised = PyErr_CheckSignals() < 0;
    state = PyEval_SaveThread();
    return raised;
  };
  bool finished;
  try {
    const InterruptCheck check = interruptible ? InterruptCheck(signal_raised) : nullptr;
    finished = work(builds[build].*part, static_cast<int>(threads), check);
  } catch (const std::exception&) {
    PyEval_RestoreThread(state);
    throw;
  }
  PyEval_RestoreThread(state);
  if (!finished) throw PythonError{};
}

// Calls `body`, and turns what it throws into Python's errors.
template <void (*body)(Arguments&, Buffers&)>
PyObject* entry(PyObject*, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  Buffers buffers;
  try {
    Arguments arguments(values, positional, names);
    body(arguments, buffers);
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

template <void (*body)(Arguments&, Buffers&)>
PyMethodDef method(const char* name, const char* doc) {
  // Through void (*)(), as CPython itself casts functions of this kind.
  const auto function = reinterpret_cast<void (*)()>(entry<body>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL | METH_KEYWORDS, doc};
}

}  // namespace anyattn
