// The first statement of both attention kernels. MLX declares the names that it finds in a body.
const anyattn::Arrays<T, KV> arrays = {
    anyattn::view_of(q, q_strides),
    anyattn::view_of(k, k_strides),
    anyattn::view_of(v, v_strides),
    anyattn::view_of(mask, mask_strides),
    anyattn::view_of(own_bias, own_bias_strides),
    anyattn::view_of(wide_bias, wide_bias_strides),
    anyattn::view_of(slopes, slopes_strides),
    anyattn::view_of(sinks, sinks_strides),
    anyattn::view_of(k_scales, k_scales_strides),
    anyattn::view_of(v_scales, v_scales_strides),
    table,
    positions,
    out,
    lse,
    partials,
};
