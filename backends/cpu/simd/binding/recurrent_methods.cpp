// The Python entry points of the ops that carry a state. ../../extension/recurrent.py calls them.
#include "../recurrent/problems.h"
#include "entry.h"

namespace anyattn {
namespace {

// Keeps the size of any scratch memory within int64.
constexpr int64_t kMaxWidth = 1 << 16, kMaxHeads = 1 << 12;

// Reads one call's arrays. Their axes become the last ones of four.
struct Reader {
  Arguments& a;
  Buffers& buffers;
  int64_t shape[4] = {};  // of the latest

  Dtype dtype(const char* name) const { return a.dtype(name, Dtype::kBFloat16); }

  View input(const char* name, Dtype dtype, std::array<int64_t, 4> expected,
             int flags = PyBUF_STRIDES) {
    const View view = buffers.get_padded(name, a.object(name), dtype, shape, flags);
    for (int axis = 0; axis < 4; ++axis)
      require(shape[axis] <= kMaxDim && (expected[axis] == kAny || shape[axis] == expected[axis]),
              name, "has the wrong shape");
    return view;
  }

  View optional(const char* name, Dtype dtype, std::array<int64_t, 4> expected) {
    std::fill_n(shape, 4, 0);
    return a.has(name) ? input(name, dtype, expected) : View{};
  }

  View output(const char* name, Dtype dtype, std::array<int64_t, 4> expected) {
    const View view = input(name, dtype, expected, PyBUF_STRIDES | PyBUF_WRITABLE);
    const bool is_empty = std::count(shape, shape + 4, 0);
    require(is_empty || shape[3] == 1 || view.strides[3] == item_size(dtype), name,
            "has strided rows");
    return view;
  }

  // A vjp needs an entry to write for every sequence.
  std::vector<StatefulSequence> sequences(int64_t lines, int64_t tokens, int64_t readable,
                                          int64_t writable, bool is_vjp) {
    const Py_buffer& buffer = buffers.get("sequences", a.object("sequences"), 8, {kAny, 5});
    const View table = view_of(buffer, Dtype{});
    std::vector<StatefulSequence> all(buffer.shape[0]);
    for (size_t n = 0; n < all.size(); ++n) {
      const auto field = [&](int column, int64_t low, int64_t high) {
        const int64_t value = item<int64_t>(table, n, column);
        require(low <= value && value <= high, "sequences", "is out of range");
        return value;
      };
      const int64_t start = field(1, 0, tokens);
      all[n] = {field(0, 0, lines - 1), start, field(2, 0, tokens - start),
                field(3, -1, readable - 1), field(4, is_vjp ? 0 : -1, writable - 1)};
    }
    return all;
  }
};

// From [1, B, H, T] to [B, H, T, 1].
View as_columns(View x) {
  std::rotate(x.strides, x.strides + 1, x.strides + 4);
  return x;
}

template <bool is_vjp>
void delta(Arguments& a, Buffers& buffers) {
  Reader r{a, buffers};
  Delta p{};
  const Dtype dtype = r.dtype("dtype"), g_dtype = r.dtype("g_dtype"), wide = Dtype::kFloat32;
  p.q = r.input("q", dtype, {kAny, kAny, kAny, kAny});
  const int64_t lines = r.shape[0], tokens = r.shape[2];
  p.key_heads = r.shape[1], p.key_dim = r.shape[3];
  p.v = r.input("v", dtype, {lines, kAny, tokens, kAny});
  p.heads = r.shape[1], p.value_dim = r.shape[3];
  require(p.key_heads >= 1 && p.key_dim >= 1 && p.key_dim <= kMaxWidth, "q", "has the wrong shape");
  require(p.heads >= 1 && p.heads <= kMaxHeads && p.heads % p.key_heads == 0 && p.value_dim >= 1 &&
              p.value_dim <= kMaxWidth,
          "v", "has the wrong shape");
  p.scale = a.number("scale");
  p.normalize = a.integer("normalize"), p.per_channel = a.integer("per_channel");
  p.is_invariant = a.integer("is_invariant", false);
  const std::array<int64_t, 4> keys{lines, p.key_heads, tokens, p.key_dim},
      values{lines, p.heads, tokens, p.value_dim}, by_head{1, lines, p.heads, tokens},
      by_channel{lines, p.heads, tokens, p.key_dim}, states{kAny, p.heads, p.key_dim, p.value_dim};
  p.k = r.input("k", dtype, keys);
  p.g = p.per_channel ? r.input("g", g_dtype, by_channel)
                      : as_columns(r.input("g", g_dtype, by_head));
  p.beta = as_columns(r.input("beta", r.dtype("beta_dtype"), by_head));
  p.state = r.optional("state", wide, states);
  const int64_t readable = r.shape[0];
  (is_vjp ? p.dstate : p.last_state) = r.output(is_vjp ? "dstate" : "last_state", wide, states);
  const int64_t writable = r.shape[0];
  p.sequences = r.sequences(lines, tokens, readable, writable, is_vjp);
  if (is_vjp) {
    p.d_out = r.input("d_out", dtype, values);
    p.d_last_state = r.optional("d_last_state", wide, {writable, p.heads, p.key_dim, p.value_dim});
    p.dq = r.output("dq", dtype, keys), p.dk = r.output("dk", dtype, keys);
    p.dv = r.output("dv", dtype, values);
    p.dg = p.per_channel ? r.output("dg", g_dtype, by_channel)
                         : as_columns(r.output("dg", g_dtype, by_head));
    p.dbeta = as_columns(r.output("dbeta", p.beta.dtype, by_head));
  } else {
    p.out = r.output("out", dtype, values);
  }
  without_gil(a, &UsableBuild::recurrent,
              [&](auto&&... how) { return (is_vjp ? delta_rule_vjp : delta_rule)(p, how...); });
}

template <bool is_vjp>
void convolution(Arguments& a, Buffers& buffers) {
  Reader r{a, buffers};
  CausalConv p{};
  const Dtype dtype = r.dtype("dtype"), weight_dtype = r.dtype("weight_dtype");
  const Dtype state_dtype = r.dtype("state_dtype");
  p.x = r.input("x", dtype, {1, kAny, kAny, kAny});
  const int64_t lines = r.shape[1], tokens = r.shape[2];
  p.channels = r.shape[3];
  p.weight = r.input("weight", weight_dtype, {1, 1, p.channels, kAny});
  p.width = r.shape[3];
  require(p.channels >= 1 && p.width >= 1 && p.width <= kMaxWidth, "weight", "has the wrong shape");
  const std::array<int64_t, 4> like_x{1, lines, tokens, p.channels}, like_bias{1, 1, 1, p.channels},
      states{1, kAny, p.width - 1, p.channels};
  p.silu = a.integer("silu");
  p.bias = r.optional("bias", weight_dtype, like_bias);
  p.state = r.optional("state", state_dtype, states);
  const int64_t readable = r.shape[1];
  (is_vjp ? p.dstate : p.last_state) =
      is_vjp ? r.output("dstate", dtype, states) : r.output("last_state", state_dtype, states);
  const int64_t writable = r.shape[1];
  p.sequences = r.sequences(lines, tokens, readable, writable, is_vjp);
  if (is_vjp) {
    p.d_out = r.input("d_out", dtype, like_x);
    p.d_last_state = r.optional("d_last_state", dtype, {1, writable, p.width - 1, p.channels});
    p.dx = r.output("dx", dtype, like_x);
    p.dweight = r.output("dweight", weight_dtype, {1, 1, p.channels, p.width});
    if (p.bias) p.dbias = r.output("dbias", weight_dtype, like_bias);
  } else {
    p.out = r.output("out", dtype, like_x);
  }
  without_gil(a, &UsableBuild::recurrent,
              [&](auto&&... how) { return (is_vjp ? causal_conv_vjp : causal_conv)(p, how...); });
}

}  // namespace

std::vector<PyMethodDef> recurrent_methods() {
  return {
      method<delta<false>>("delta_rule", "Fills out, and some entries of last_state."),
      method<delta<true>>("delta_rule_vjp", "Fills dq, dk, dv, dg, dbeta and dstate."),
      method<convolution<false>>("causal_conv", "Fills out, and some entries of last_state."),
      method<convolution<true>>("causal_conv_vjp", "Fills dx, dweight, dbias and dstate."),
  };
}

}  // namespace anyattn
