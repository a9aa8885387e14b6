// The first statements of both attention kernels. MLX declares the names that it finds in a body.
// These take all of the 31 buffers that Metal allows, since each array's strides take one too.
const bool is_pool = settings[anyattn::SETTING_IS_POOL] != 0;
typedef typename anyattn::Element<OF_K, K_IS_INT4>::Type Key;
typedef typename anyattn::Element<OF_V, V_IS_INT4>::Type Value;
const anyattn::Arrays<T, anyattn::Elements<Key, Value>> arrays = {
    anyattn::view_of(q, q_strides),
    anyattn::stored_view_of<Key>(k, k_strides, is_pool),
    anyattn::stored_view_of<Value>(v, v_strides, is_pool),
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
