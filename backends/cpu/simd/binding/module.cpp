// The Python entry points. The files of ../../extension show their arguments.
#include "../builds.h"
#include "problem_reader.h"

namespace anyattn {
namespace {

const std::vector<const Build*> builds = usable_builds();

// Calls work(build, threads, interrupted), which returns false if it was interrupted.
template <class Work>
void without_gil(Arguments& a, Work work) {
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
    finished = work(*builds[build], static_cast<int>(threads), check);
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

template <Pass pass, auto compute>
void attention(Arguments& a, Buffers& buffers) {
  const Problem problem = ProblemReader(a, buffers).read(pass);
  without_gil(a, [&](auto&&... how) { return compute(problem, how...); });
}

void linear_layer(Arguments& a, Buffers& buffers) {
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  const int size = item_size(dtype);
  Linear p{};
  p.x = buffers.get_padded("x", a.object("x"), dtype, p.x_shape);
  p.inputs = p.x_shape[3];
  const Py_buffer& weight = buffers.get("weight", a.object("weight"), size, {kAny, p.inputs});
  p.outputs = weight.shape[0];
  require(weight.strides[1] == size || p.inputs < 2 || !p.outputs, "weight", "has strided rows");
  p.weight = view_of(weight, dtype, 2);
  if (a.has("bias"))
    p.bias = view_of(buffers.get("bias", a.object("bias"), size, {p.outputs}), dtype, 3);
  int64_t shape[4];
  p.y = buffers.get_padded("y", a.object("y"), dtype, shape, kWritable);
  require(std::equal(shape, shape + 3, p.x_shape) && shape[3] == p.outputs, "y",
          "has the wrong shape");
  if (p.outputs) p.rows = shape[0] * shape[1] * shape[2];  // They are all in memory, so it fits.
  p.y.strides[2] = p.outputs * size;
  without_gil(a, [&](auto&&... how) { return linear(p, how...); });
}

void row_op(Arguments& a, Buffers& buffers) {
  constexpr std::string_view kinds[] = {"silu", "rms_norm", "layer_norm", "rope"};
  RowOp p{};
  p.kind = static_cast<RowOp::Kind>(a.choice("op", kinds));
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  p.x = buffers.get_padded("x", a.object("x"), dtype, p.shape);
  // An array whose last axis has `dim` entries. Only y may not broadcast along the others.
  const auto beside_x = [&](const char* name, Dtype own, int64_t dim, int flags = PyBUF_STRIDES) {
    int64_t shape[4];
    const View view = buffers.get_padded(name, a.object(name), own, shape, flags);
    for (int axis = 0; axis < 3; ++axis)
      require(shape[axis] == p.shape[axis] || (shape[axis] == 1 && flags != kWritable), name,
              "has the wrong shape");
    require(shape[3] == dim, name, "has the wrong shape");
    return view;
  };
  const int64_t dim = p.shape[3];
  p.y = beside_x("y", dtype, dim, kWritable);
  if (p.kind == RowOp::kRope) {
    p.first = beside_x("cos", Dtype::kFloat32, dim / 2);
    p.second = beside_x("sin", Dtype::kFloat32, dim / 2);
  } else if (p.kind != RowOp::kSilu) {
    p.eps = a.number("eps");
    if (a.has("weight")) p.first = beside_x("weight", dtype, dim);
    if (a.has("bias")) p.second = beside_x("bias", dtype, dim);
  }
  without_gil(a, [&](auto&&... how) { return map_rows(p, how...); });
}

template <void (*body)(Arguments&, Buffers&)>
PyMethodDef method(const char* name, const char* doc) {
  // Through void (*)(), as CPython itself casts functions of this kind.
  const auto function = reinterpret_cast<void (*)()>(entry<body>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL | METH_KEYWORDS, doc};
}

PyObject* build_names(PyObject*, PyObject*) {
  std::string names;
  for (const Build* build : builds) names += std::string(build->name) + " ";
  return PyUnicode_FromString(names.c_str());
}

PyMethodDef methods[] = {
    method<attention<Pass::kForward, attend>>("attention", "Fills out and lse."),
    method<attention<Pass::kJvp, attend_jvp>>("jvp", "Fills out and d_out."),
    method<attention<Pass::kVjp, attend_vjp>>("vjp", "Fills dq, and adds to dk and dv."),
    method<linear_layer>("linear", "Fills y."),
    method<row_op>("rows", "Fills y."),
    method<attention<Pass::kMass, attention_mass>>("mass", "Adds to mass."),
    {"builds", build_names, METH_NOARGS, "The usable builds, the fastest first, between spaces."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_simd", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace anyattn

PyMODINIT_FUNC PyInit__simd() { return PyModule_Create(&anyattn::module); }
