// The first statements of both passes of the vjp.
const anyattn::VjpArrays<T> arrays = {
    anyattn::view_of(q, q_strides),
    anyattn::view_of(k, k_strides),
    anyattn::view_of(v, v_strides),
    anyattn::view_of(mask, mask_strides),
    anyattn::view_of(blocks, blocks_strides),
    anyattn::view_of(own_bias, own_bias_strides),
    anyattn::view_of(wide_bias, wide_bias_strides),
    anyattn::view_of(slopes, slopes_strides),
    anyattn::view_of(sinks, sinks_strides),
    anyattn::view_of(d_out, d_out_strides),
    anyattn::view_of(totals, totals_strides),
    settings,
    tables,
    plan,
};
threadgroup float tiles[2 * int(anyattn::Tiling<WIDTH>::TILE_FLOATS)];
threadgroup float pads[int(anyattn::SIMDGROUPS) * int(anyattn::Tiling<WIDTH>::PAD_FLOATS)];
