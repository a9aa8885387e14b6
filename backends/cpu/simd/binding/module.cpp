// The Python entry points. The files of ../../extension show their arguments.
#include "../builds.h"
#include "entry.h"
#include "problem_reader.h"

namespace anyattn {
namespace {

const std::vector<const Build*> builds = usable_builds();

template <Pass pass, auto compute>
void attention(Arguments& a, Buffers& buffers) {
  const Problem problem = ProblemReader(a, buffers).read(pass);
  without_gil(a, builds, [&](const Build& build, auto&&... how) {
    return compute(problem, build.for_problem(problem), how...);
  });
}

PyObject* build_names(PyObject*, PyObject*) {
  std::string names;
  for (const Build* build : builds) names += std::string(build->name) + " ";
  return PyUnicode_FromString(names.c_str());
}

std::vector<PyMethodDef> all_methods() {
  std::vector<PyMethodDef> methods = {
      method<attention<Pass::kForward, attend>>("attention", "Fills out and lse."),
      method<attention<Pass::kJvp, attend_jvp>>("jvp", "Fills out and d_out."),
      method<attention<Pass::kVjp, attend_vjp>>("vjp", "Fills dq, dk, dv and d_bias."),
      method<attention<Pass::kMass, attention_mass>>("mass", "Adds to mass."),
      {"builds", build_names, METH_NOARGS, "The usable builds, the fastest first, between spaces."},
  };
  for (const PyMethodDef& layer : layer_methods()) methods.push_back(layer);
  methods.push_back({});
  return methods;
}

// Never destroyed, as a daemon thread may call a method while the process ends.
PyMethodDef* const methods = (new std::vector(all_methods()))->data();
PyModuleDef module = {PyModuleDef_HEAD_INIT, "_simd", nullptr, 0, methods, {}, {}, {}, {}};

}  // namespace

std::vector<std::string_view> usable_build_names() {
  std::vector<std::string_view> names;
  for (const Build* build : builds) names.push_back(build->name);
  return names;
}

}  // namespace anyattn

PyMODINIT_FUNC PyInit__simd() { return PyModule_Create(&anyattn::module); }
