// The Python entry points of the layers. The files of ../../extension show their arguments.
#include "../layers/problems.h"
#include "entry.h"

namespace anyattn {
namespace {

Dtype float_dtype(Arguments& a, const char* name, Dtype absent) {
  return a.has(name) ? a.dtype(name, Dtype::kBFloat16) : absent;
}

void linear_layer(Arguments& a, Buffers& buffers) {
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  const Dtype weight_dtype = float_dtype(a, "weight_dtype", dtype);
  const Dtype bias_dtype = float_dtype(a, "bias_dtype", dtype);
  const int size = item_size(weight_dtype);
  Linear p{};
  p.x = buffers.get_padded("x", a.object("x"), dtype, p.x_shape);
  p.inputs = p.x_shape[3];
  p.is_invariant = a.integer("is_invariant", false);
  const Py_buffer& weight = buffers.get("weight", a.object("weight"), size, {kAny, p.inputs});
  p.outputs = weight.shape[0];
  require(weight.strides[1] == size || p.inputs < 2 || !p.outputs, "weight", "has strided rows");
  p.weight = view_of(weight, weight_dtype, 2);
  if (a.has("bias"))
    p.bias = view_of(buffers.get("bias", a.object("bias"), item_size(bias_dtype), {p.outputs}),
                     bias_dtype, 3);
  int64_t shape[4];
  p.y = buffers.get_padded("y", a.object("y"), dtype, shape, kWritable);
  require(std::equal(shape, shape + 3, p.x_shape) && shape[3] == p.outputs, "y",
          "has the wrong shape");
  if (p.outputs) p.rows = shape[0] * shape[1] * shape[2];  // They are all in memory, so it fits.
  p.y.strides[2] = p.outputs * item_size(dtype);
  without_gil(a, &UsableBuild::layers, [&](auto&&... how) { return linear(p, how...); });
}

// Reads the other arrays of a call beside a shape of four axes.
struct Beside {
  Arguments& a;
  Buffers& buffers;
  const int64_t (&shape)[4];

  // It may broadcast along the first three axes, and with `last_too` along all.
  View input(const char* name, Dtype dtype, int64_t dim, bool last_too = false) const {
    int64_t own[4];
    const View view = buffers.get_padded(name, a.object(name), dtype, own);
    for (int axis = 0; axis < 3; ++axis)
      require(own[axis] == shape[axis] || own[axis] == 1, name, "has the wrong shape");
    require(own[3] == dim || (last_too && own[3] == 1), name, "has the wrong shape");
    return view;
  }

  // It has `size` entries along `axis`.
  View output(const char* name, Dtype dtype, int64_t size, int axis = 3) const {
    int64_t own[4];
    const View view = buffers.get_padded(name, a.object(name), dtype, own, kWritable);
    for (int i = 0; i < 4; ++i)
      require(own[i] == (i == axis ? size : shape[i]), name, "has the wrong shape");
    return view;
  }
};

void elementwise(Arguments& a, Buffers& buffers) {
  const std::string_view name = a.text("op");
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  Elementwise p{};
  p.y =
      buffers.get_padded("y", a.object("y"), float_dtype(a, "y_dtype", dtype), p.shape, kWritable);
  const Beside beside{a, buffers, p.shape};
  p.x = beside.input("x", dtype, p.shape[3], true);
  if (a.has("other")) p.other = beside.input("other", dtype, p.shape[3], true);
  p.number = a.number("number", 0);
  without_gil(a, &UsableBuild::layers, [&](const LayerBuild& build, auto&&... how) {
    p.loop = build.find_loop(name, p);
    require(p.loop, "op", "is not supported");
    return map_elements(p, build, how...);
  });
}

void read_operands(RowOp& p, const Beside& beside) {
  Arguments& a = beside.a;
  const int64_t dim = p.shape[3];
  if (p.kind == RowOp::kAffine) {
    p.centre = beside.input("centre", Dtype::kFloat32, dim, true);
    p.first = beside.input("weight", Dtype::kFloat32, dim, true);
    p.second = beside.input("bias", Dtype::kFloat32, dim, true);
    const int64_t stride = p.centre.strides[3];
    require((stride == 0 || stride == 4) && p.first.strides[3] == stride &&
                p.second.strides[3] == stride,
            "centre, weight and bias", "must have rows that are alike, and packed");
  } else if (p.kind == RowOp::kRmsNorm || p.kind == RowOp::kLayerNorm) {
    p.eps = a.number("eps");
    if (a.has("weight")) p.first = beside.input("weight", p.x.dtype, dim);
    if (a.has("bias")) p.second = beside.input("bias", p.x.dtype, dim);
  } else {
    p.down_columns = a.integer("down_columns", false);
  }
}

void row_op(Arguments& a, Buffers& buffers) {
  constexpr std::string_view kinds[] = {"softmax",  "log_softmax", "moments",
                                        "rms_norm", "layer_norm",  "affine"};
  RowOp p{};
  p.kind = static_cast<RowOp::Kind>(a.choice("op", kinds));
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  p.x = buffers.get_padded("x", a.object("x"), dtype, p.shape);
  const Beside beside{a, buffers, p.shape};
  read_operands(p, beside);
  p.y = p.kind == RowOp::kMoments
            ? beside.output("y", Dtype::kFloat32, p.kMomentFields, 3 - p.down_columns)
            : beside.output("y", dtype, p.shape[3]);
  without_gil(a, &UsableBuild::layers, [&](auto&&... how) { return map_rows(p, how...); });
}

void rope_layer(Arguments& a, Buffers& buffers) {
  RowOp p{};
  p.kind = a.integer("interleaved") ? RowOp::kInterleavedRope : RowOp::kRope;
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  p.x = buffers.get_padded("x", a.object("x"), dtype, p.shape);
  p.y = Beside{a, buffers, p.shape}.output("y", dtype, p.shape[3]);
  const Py_buffer& positions =
      buffers.get("positions", a.object("positions"), 8, {kAny, p.shape[2]});
  Angles angles{view_of(positions, Dtype{}), positions.shape[0], p.shape[2], {}};
  require(angles.lines == 1 || angles.lines == p.shape[0], "positions", "has the wrong shape");
  const bool is_double = a.integer("is_double");
  const Py_buffer& frequencies =
      buffers.get("frequencies", a.object("frequencies"), is_double ? 8 : 4, {kAny});
  p.pairs = frequencies.shape[0];
  require(p.pairs <= p.shape[3] / 2, "frequencies", "has the wrong shape");
  angles.frequencies.resize(p.pairs);
  const View view = view_of(frequencies, Dtype{});
  for (int64_t i = 0; i < p.pairs; ++i)
    angles.frequencies[i] = is_double ? item<double>(view, i) : item<float>(view, i);
  without_gil(a, &UsableBuild::layers, [&](auto&&... how) { return rope(p, angles, how...); });
}

void cache_write(Arguments& a, Buffers& buffers) {
  constexpr const char* names[2][5] = {{"key", "key_dtype", "k", "k_scales", "k_codec"},
                                       {"value", "value_dtype", "v", "v_scales", "v_codec"}};
  CacheWrite p{};
  p.dtype = a.dtype("dtype", Dtype::kBFloat16);
  const Py_buffer& slots =
      buffers.get("slots", a.object("slots"), 4, {kAny, kAny}, false, PyBUF_C_CONTIGUOUS);
  const int64_t batch = slots.shape[0], tokens = slots.shape[1];
  int64_t heads = kAny, capacity = kAny;
  for (int i = 0; i < 2; ++i) {
    const auto [name, dtype_name, plane_name, scales_name, codec] = names[i];
    const Dtype stored = a.has(codec) ? a.dtype(codec, Dtype::kFloat8) : p.dtype;
    const auto plane = [&](const char* own, Dtype dtype, int64_t dim) {
      const Py_buffer& x = buffers.get(own, a.object(own), item_size(dtype), {heads, capacity, dim},
                                       false, PyBUF_STRIDES | PyBUF_WRITABLE);
      require(!x.len || dim == 1 || x.strides[2] == x.itemsize, own, "has strided rows");
      capacity = x.shape[1];
      return view_of(x, dtype, 1);
    };
    const Dtype dtype = a.dtype(dtype_name, Dtype::kBFloat16);
    const Py_buffer& x =
        buffers.get(name, a.object(name), item_size(dtype), {batch, heads, tokens, kAny});
    heads = x.shape[1];
    require(x.shape[3] < kMaxDim && heads < kMaxDim, name, "is too long");
    const View target = plane(plane_name, stored, items_of(stored, x.shape[3]));
    p.sides[i] = {view_of(x, dtype), target, {}, x.shape[3]};
    if (is_code(stored)) p.sides[i].scales = plane(scales_name, Dtype::kFloat32, 1);
  }
  p.shape[0] = batch, p.shape[1] = heads, p.shape[2] = tokens;
  p.slots.resize(batch * tokens);
  for (size_t i = 0; i < p.slots.size(); ++i) {
    std::memcpy(&p.slots[i], static_cast<char*>(slots.buf) + 4 * i, 4);
    require(p.slots[i] < capacity, "slots", "names one outside the pool");
  }
  without_gil(a, &UsableBuild::layers, [&](auto&&... how) { return write_cache(p, how...); });
}

void merge_parts(Arguments& a, Buffers& buffers) {
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  Merge p{};
  p.out = buffers.get_padded("out", a.object("out"), dtype, p.shape, kWritable);
  const Beside beside{a, buffers, p.shape};
  p.lse = beside.output("lse", Dtype::kFloat32, 1);
  p.outs[0] = beside.input("out_a", dtype, p.shape[3]);
  p.outs[1] = beside.input("out_b", dtype, p.shape[3]);
  p.lses[0] = beside.input("lse_a", Dtype::kFloat32, 1);
  p.lses[1] = beside.input("lse_b", Dtype::kFloat32, 1);
  without_gil(a, &UsableBuild::layers, [&](auto&&... how) { return merge(p, how...); });
}

// Both arrays are bytes, with packed rows.
void take_rows(Arguments& a, Buffers& buffers) {
  const Py_buffer& x = buffers.get("x", a.object("x"), 1, {kAny, kAny}, false, PyBUF_C_CONTIGUOUS);
  const Py_buffer& given = buffers.get("indices", a.object("indices"), 8, {kAny});
  const int64_t count = given.shape[0], bytes = x.shape[1];
  const Py_buffer& y = buffers.get("y", a.object("y"), 1, {count, bytes}, false, kWritable);
  std::vector<int64_t> indices(count);
  for (int64_t i = 0; i < count; ++i) {
    indices[i] = item<int64_t>(view_of(given, Dtype{}), i);
    require(indices[i] >= 0 && indices[i] < x.shape[0], "indices", "is out of range");
  }
  const auto copy = [&](int64_t first, int64_t stop, float*) {
    for (int64_t i = first; bytes && i < stop; ++i)
      std::memmove(static_cast<char*>(y.buf) + i * bytes,
                   static_cast<char*>(x.buf) + indices[i] * bytes, bytes);
  };
  without_gil(a, &UsableBuild::layers, [&](const LayerBuild&, auto&&... how) {
    return in_ranges(count, bytes / 4 + 1, 0, how..., std::cref(copy));
  });
}

void largest(Arguments& a, Buffers& buffers) {
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  TopK p{};
  p.x = buffers.get_padded("x", a.object("x"), dtype, p.shape);
  p.k = a.integer("k");
  require(p.shape[3] <= kMaxDim, "x", "is too long");
  require(p.k >= 0 && p.k <= p.shape[3], "k", "is out of range");
  const Beside beside{a, buffers, p.shape};
  p.indices = beside.output("indices", Dtype::kFloat32, p.k);  // int32, which has that size
  if (a.has("values")) p.values = beside.output("values", dtype, p.k);
  without_gil(a, &UsableBuild::layers, [&](auto&&... how) { return top_k(p, how...); });
}

// Gives the number of y's channels. `geometry` is [kernel, stride, padding, dilation] by two axes.
int64_t read_windows(Windows& p, Arguments& a, Buffers& buffers) {
  const Dtype dtype = a.dtype("dtype", Dtype::kBFloat16);
  p.x = buffers.get_padded("x", a.object("x"), dtype, p.shape);
  require(p.x.strides[3] == item_size(dtype) || p.shape[3] == 1 || !p.shape[0], "x",
          "has strided rows");
  const View geometry =
      view_of(buffers.get("geometry", a.object("geometry"), 8, {4, 2}), Dtype::kFloat64);
  int64_t y_shape[4];
  p.y = buffers.get_padded("y", a.object("y"), dtype, y_shape, kWritable);
  for (int axis = 0; axis < 2; ++axis) {
    const auto setting = [&](int row, int64_t least) {
      const int64_t value = item<int64_t>(geometry, row, axis);
      require(value >= least && value <= p.kMaxExtent, "geometry", "is out of range");
      return value;
    };
    p.kernel[axis] = setting(0, 1), p.stride[axis] = setting(1, 1);
    p.padding[axis] = setting(2, 0), p.dilation[axis] = setting(3, 1);
    const int64_t size = p.shape[2 + axis];
    const int64_t room = size + 2 * p.padding[axis] - (p.kernel[axis] - 1) * p.dilation[axis] - 1;
    require(size >= 1 && size <= p.kMaxExtent && room >= 0, "x", "has the wrong shape");
    p.out[axis] = room / p.stride[axis] + 1;
    require(y_shape[2 + axis] == p.out[axis] && y_shape[0] == p.shape[0], "y",
            "has the wrong shape");
  }
  return y_shape[1];
}

void pool_layer(Arguments& a, Buffers& buffers) {
  Pool p{};
  require(read_windows(p, a, buffers) == p.shape[1], "y", "has the wrong shape");
  for (int axis = 0; axis < 2; ++axis)
    require(p.dilation[axis] == 1 && 2 * p.padding[axis] <= p.kernel[axis], "geometry",
            "is out of range");
  p.is_maximum = a.integer("is_maximum"), p.counts_padding = a.integer("counts_padding");
  without_gil(a, &UsableBuild::layers, [&](auto&&... how) { return pool(p, how...); });
}

void convolution_layer(Arguments& a, Buffers& buffers) {
  Convolution p{};
  const int64_t outputs = read_windows(p, a, buffers);
  p.groups = a.integer("groups");
  require(p.groups >= 1 && p.groups <= p.shape[1] && p.shape[1] <= p.kMaxExtent &&
              p.shape[1] % p.groups == 0 && outputs % p.groups == 0,
          "groups", "does not divide the channels");
  p.group_inputs = p.shape[1] / p.groups, p.group_outputs = outputs / p.groups;
  const int size = item_size(p.x.dtype);
  const int64_t depth = p.group_inputs * p.kernel[0] * p.kernel[1];
  p.weight = view_of(
      buffers.get("weight", a.object("weight"), size, {outputs, depth}, false, PyBUF_C_CONTIGUOUS),
      p.x.dtype, 2);
  if (a.has("bias"))
    p.bias = view_of(buffers.get("bias", a.object("bias"), size, {outputs}), p.x.dtype, 3);
  without_gil(a, &UsableBuild::layers, [&](auto&&... how) { return convolve(p, how...); });
}

}  // namespace

std::vector<PyMethodDef> layer_methods() {
  return {
      method<linear_layer>("linear", "Fills y."),
      method<elementwise>("elementwise", "Fills y."),
      method<row_op>("rows", "Fills y."),
      method<rope_layer>("rope", "Fills y."),
      method<cache_write>("write_cache", "Fills some slots of k, v and their scales."),
      method<merge_parts>("merge", "Fills out and lse."),
      method<take_rows>("take_rows", "Fills y."),
      method<largest>("top_k", "Fills indices and values."),
      method<pool_layer>("pool", "Fills y."),
      method<convolution_layer>("convolve", "Fills y."),
  };
}

}  // namespace anyattn
