// The first statements of both attention kernels. MLX declares the names that it finds in a body.
// These take all of the 31 buffers that Metal allows, since each array's strides take one too.
const bool is_pool = settings[anyattn::SETTING_IS_POOL] != 0;
const anyattn::Arrays<T, KV> arrays = {
    anyattn::view_of(q, q_strides),
    anyattn::stored_view_of<KV>(k, k_strides, is_pool),
    anyattn::stored_view_of<KV>(v, v_strides, is_pool),
    anyattn::stored_view_of<float>(k_scales, k_scales_strides, true),
    anyattn::stored_view_of<float>(v_scales, v_scales_strides, true),
    anyattn::view_of(centers, centers_strides),
    anyattn::view_of(mask, mask_strides),
    anyattn::view_of(blocks, blocks_strides),
    anyattn::view_of(own_bias, own_bias_strides),
    anyattn::view_of(wide_bias, wide_bias_strides),
    anyattn::stored_view_of<int32_t>(wide_bias, wide_bias_strides, false),
    anyattn::view_of(slopes, slopes_strides),
    anyattn::view_of(sinks, sinks_strides),
    settings,
    tables,
    plan,
    earlier,
    out,
    lse,
    partials,
};
