// Stores tokens of K and V in their slots. A row is one token of one head: key and value are
// [., B, H, T, D], and the planes [., ., H, slots, D]. With CODED it stores codes and their scales.
#include rows

#param dims: vec2<u32>  // of K and of V, which are the sides 0 and 1
#param first_slot: u32
#param slot_count: u32
#param largest: f32
#loose key
#loose value
#table slots
#output k
#output v
#if CODED
#output k_scales
#output v_scales
#end

alias Partial = u32;
fn combined(a: u32, b: u32) -> u32 { return max(a, b); }

fn given(side: u32, row: vec4<u32>, i: u32) -> f32 {
    if (side == 0u) { return key_load(key_at(row, i)); }
    return value_load(value_at(row, i));
}

// As the cache's dtype would hold it.
fn token(side: u32, row: vec4<u32>, i: u32) -> f32 {
    return bitcast<f32>(widen_$dtype(narrow_$dtype(bitcast<u32>(given(side, row, i))), 0u));
}

fn store(side: u32, share: Share, place: vec4<u32>, size: u32) {
    #if CODED
    var amax = 0u;  // As bits, where NaN is the largest of all.
    for (var i = share.lane; i < size; i += p.lanes) { amax = max(amax, size_bits(token(side, share.row, i))); }
    amax = across_row(share, amax);
    let scale = select(from_bits(NAN), rounded(bitcast<f32>(amax) / p.largest), amax < INFINITY);
    let has_codes = amax < INFINITY && scale > 0.0;
    if (share.leads && size > 0u) {
        if (side == 0u) { k_scales_store(k_scales_at(place, 0u), scale); }
        if (side == 1u) { v_scales_store(v_scales_at(place, 0u), scale); }
    }
    #end
    for (var first = 4u * share.lane; first < size; first += 4u * p.lanes) {
        var values = vec4(0.0);
        #unroll c < 4 {
            let i = min(first + c, size - 1u);
            #if CODED
            values[c] = select(0.0, token(side, share.row, i) / scale, has_codes);
            #else
            values[c] = given(side, share.row, i);
            #end
        }
        if (side == 0u) { k_store_quad(k_at(place, first), p.k_last_stride, size - first, values); }
        if (side == 1u) { v_store_quad(v_at(place, first), p.v_last_stride, size - first, values); }
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let share = share_of(group_at(thread.place, thread.grid), thread.local.x);
    let slot = bitcast<u32>(slots[slots_at(share.row, 0u)]) - p.first_slot;  // Padding is -1.
    let is_stored = share.length > 0u && slot < p.slot_count;
    #unroll side < 2 {
        store(side, share, vec4(share.row.xyz, slot), select(0u, p.dims[side], is_stored));
    }
}
