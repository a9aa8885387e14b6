// The Python entry points. The files of ../../extension show their arguments.
#include "entry.h"
#include "problem_reader.h"

namespace anyattn {
namespace {

template <Pass pass, auto compute>
void attention(Arguments& a, Buffers& buffers) {
  const Problem problem = ProblemReader(a, buffers).read(pass);
  without_gil(a, &UsableBuild::attention, [&](const Build& build, auto&&... how) {
    return compute(problem, build.for_problem(problem), how...);
  });
}

PyObject* build_names(PyObject*, PyObject*) {
  std::string names;
  for (const UsableBuild& build : usable_builds()) (names += build.name) += " ";
  return PyUnicode_FromString(names.c_str());
}

PyObject* set_names(PyObject*, PyObject*) {
  std::string names;
  for (const std::string_view name : processor_sets()) (names += name) += " ";
  return PyUnicode_FromString(names.c_str());
}

void worker_cores(Arguments& a, Buffers& buffers) {
  const Py_buffer& buffer = buffers.get("cores", a.object("cores"), 4, {kAny});
  std::vector<int> cores(buffer.shape[0]);
  for (size_t i = 0; i < cores.size(); ++i) {
    cores[i] = item<int32_t>(view_of(buffer, Dtype{}), i);
    require(cores[i] >= 0 && cores[i] < 1 << 20, "cores", "is out of range");
  }
  a.expect_all_read();
  set_worker_cores(std::move(cores));
}

std::vector<PyMethodDef> all_methods() {
  std::vector<PyMethodDef> methods = {
      method<attention<Pass::kForward, attend>>("attention", "Fills out and lse."),
      method<attention<Pass::kJvp, attend_jvp>>("jvp", "Fills out and d_out."),
      method<attention<Pass::kVjp, attend_vjp>>("vjp", "Fills dq, dk, dv and d_bias."),
      method<attention<Pass::kMass, attention_mass>>("mass", "Adds to mass."),
      {"builds", build_names, METH_NOARGS, "The usable builds, the default first, between spaces."},
      {"processor_sets", set_names, METH_NOARGS, "Likewise, with those that weren't compiled."},
      method<worker_cores>("set_worker_cores", "Says where the workers that start later may run."),
  };
  for (const PyMethodDef& layer : layer_methods()) methods.push_back(layer);
  for (const PyMethodDef& each : recurrent_methods()) methods.push_back(each);
  methods.push_back({});
  return methods;
}

// Never destroyed, as a daemon thread may call a method while the process ends.
PyMethodDef* const methods = (new std::vector(all_methods()))->data();
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_simd", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace

}  // namespace anyattn

PyMODINIT_FUNC PyInit__simd() { return PyModule_Create(&anyattn::module); }
