// The Python entry points of the layers. ../../extension/layers.py shows their arguments.
#include "../layers/problems.h"
#include "entry.h"

namespace anyattn {
namespace {

// The layers' build for each of attention's, several of which may share an instruction set.
std::vector<const LayerBuild*> matching_builds() {
  std::vector<const LayerBuild*> builds;
  for ([[maybe_unused]] const std::string_view name : usable_build_names()) {
#if defined(__x86_64__)
    builds.push_back(name.find("avx512") == 0 ? &layers::avx512::build : &layers::avx2::build);
#elif defined(__aarch64__)
    builds.push_back(&layers::neon::build);
#endif
  }
  return builds;
}

const std::vector<const LayerBuild*>& builds() {
  static const auto* const matching = new auto(matching_builds());
  return *matching;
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
  without_gil(a, builds(), [&](auto&&... how) { return linear(p, how...); });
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
  without_gil(a, builds(), [&](auto&&... how) { return map_rows(p, how...); });
}

}  // namespace

std::vector<PyMethodDef> layer_methods() {
  return {method<linear_layer>("linear", "Fills y."), method<row_op>("rows", "Fills y.")};
}

}  // namespace anyattn
