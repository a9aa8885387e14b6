// The Python entry points. The fused_*.py files show their arguments.
#include "../builds.h"
#include "problem_reader.h"

namespace anyattn {
namespace {

const std::vector<const Build*> builds = usable_builds();

// Calls work(build, threads, interrupted), which returns false if it was interrupted.
template <class Work>
void without_gil(const Runner& runner, Work work) {
  require(runner.build >= 0 && static_cast<size_t>(runner.build) < builds.size(), "build",
          "is out of range");
  require(runner.threads >= 1 && runner.threads <= 1024, "threads", "is out of range");
  PyThreadState* state = PyEval_SaveThread();
  const auto signal_raised = [&] {
    PyEval_RestoreThread(state);
    const bool raised = PyErr_CheckSignals() < 0;
    state = PyEval_SaveThread();
    return raised;
  };
  bool finished;
  try {
    const InterruptCheck check = runner.interruptible ? InterruptCheck(signal_raised) : nullptr;
    finished = work(*builds[runner.build], runner.threads, check);
  } catch (const std::exception&) {
    PyEval_RestoreThread(state);
    throw;
  }
  PyEval_RestoreThread(state);
  if (!finished) throw PythonError{};
}

// Calls body(buffers), and turns what it throws into Python's errors.
template <class Body>
PyObject* guarded(Body body) {
  Buffers buffers;
  try {
    body(buffers);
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
PyObject* attention(PyObject*, PyObject* args) {
  Arguments a;
  // The forward pass's format ends before the derivatives' arguments.
  const char* format = pass == Pass::kForward ? "iipOOOOOiiffLLOOiOiOOOOOOOLLOOO"
                                              : "iipOOOOOiiffLLOOiOiOOOOOOOLLOOOOOOOOL";
  if (!PyArg_ParseTuple(args, format, &a.runner.build, &a.runner.threads, &a.runner.interruptible,
                        &a.q, &a.k, &a.v, &a.out, &a.lse, &a.q_dtype, &a.kv_dtype, &a.scale,
                        &a.softcap, &a.left, &a.right, &a.mask, &a.bias, &a.bias_dtype,
                        &a.extra_bias, &a.extra_bias_dtype, &a.slopes, &a.sinks, &a.q_offset,
                        &a.q_lengths, &a.kv_lengths, &a.table, &a.starts, &a.page_size, &a.keys,
                        &a.k_scales, &a.v_scales, &a.key_positions, &a.dq, &a.dk, &a.dv, &a.d_out,
                        &a.d_sinks, &a.first_head))
    return nullptr;
  return guarded([&](Buffers& buffers) {
    const Problem problem = ProblemReader(a, buffers).read(pass);
    without_gil(a.runner, [&](auto&&... how) { return compute(problem, how...); });
  });
}

PyObject* linear_layer(PyObject*, PyObject* args) {
  Runner runner;
  int code;
  PyObject *x, *weight, *bias, *y;
  if (!PyArg_ParseTuple(args, "iipiOOOO", &runner.build, &runner.threads, &runner.interruptible,
                        &code, &x, &weight, &bias, &y))
    return nullptr;
  return guarded([&](Buffers& buffers) {
    const Dtype dtype = float_dtype(code, Dtype::kBFloat16);
    const int size = item_size(dtype);
    const Py_buffer& rows = buffers.get("x", x, size, {kAny, kAny});
    const Py_buffer& matrix = buffers.get("weight", weight, size, {kAny, rows.shape[1]});
    Linear p{rows.shape[0], rows.shape[1], matrix.shape[0], {}, {}, {}, {}};
    require(matrix.strides[1] == size || p.inputs < 2 || !p.outputs, "weight", "has strided rows");
    p.x = view_of(rows, dtype, 2);
    p.weight = view_of(matrix, dtype, 2);
    if (bias != Py_None) p.bias = view_of(buffers.get("bias", bias, size, {p.outputs}), dtype, 3);
    p.y = view_of(buffers.get("y", y, size, {p.rows, p.outputs}, false, kWritable), dtype, 2);
    without_gil(runner, [&](auto&&... how) { return linear(p, how...); });
  });
}

PyObject* row_op(PyObject*, PyObject* args) {
  Runner runner;
  int kind, code;
  PyObject *x, *first, *second, *y;
  RowOp p{};
  if (!PyArg_ParseTuple(args, "iipiiOOOfO", &runner.build, &runner.threads, &runner.interruptible,
                        &kind, &code, &x, &first, &second, &p.eps, &y))
    return nullptr;
  return guarded([&](Buffers& buffers) {
    require(kind >= 0 && kind <= RowOp::kRope, "kind", "is out of range");
    p.kind = static_cast<RowOp::Kind>(kind);
    const Dtype dtype = float_dtype(code, Dtype::kBFloat16);
    const Py_buffer& given = buffers.get("x", x, item_size(dtype), {kAny, kAny, kAny, kAny});
    std::copy_n(given.shape, 4, p.shape);
    const auto [a, b, c, dim] = p.shape;
    p.x = view_of(given, dtype);
    p.y = view_of(buffers.get("y", y, item_size(dtype), {a, b, c, dim}, false, kWritable), dtype);
    const bool is_rope = p.kind == RowOp::kRope;
    const Dtype own = is_rope ? Dtype::kFloat32 : dtype;
    const auto shape = {a, b, c, is_rope ? dim / 2 : dim};
    if (is_rope || first != Py_None)
      p.first = view_of(buffers.get("first", first, item_size(own), shape, true), own);
    if (is_rope || second != Py_None)
      p.second = view_of(buffers.get("second", second, item_size(own), shape, true), own);
    without_gil(runner, [&](auto&&... how) { return map_rows(p, how...); });
  });
}

PyObject* build_names(PyObject*, PyObject*) {
  std::string names;
  for (const Build* build : builds) names += std::string(build->name) + " ";
  return PyUnicode_FromString(names.c_str());
}

PyMethodDef methods[] = {
    {"attention", attention<Pass::kForward, attend>, METH_VARARGS, "Fills out and lse."},
    {"jvp", attention<Pass::kJvp, attend_jvp>, METH_VARARGS, "Fills out and d_out."},
    {"vjp", attention<Pass::kVjp, attend_vjp>, METH_VARARGS, "Fills dq, and adds to dk and dv."},
    {"linear", linear_layer, METH_VARARGS, "Fills y."},
    {"rows", row_op, METH_VARARGS, "Fills y."},
    {"builds", build_names, METH_NOARGS, "The usable builds, the fastest first, between spaces."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_simd", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace anyattn

PyMODINIT_FUNC PyInit__simd() { return PyModule_Create(&anyattn::module); }
