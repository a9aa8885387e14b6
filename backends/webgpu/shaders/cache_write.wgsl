// Stores tokens of K or V in their slots. A row is one token of one head: x is [., B, H, T, D], and
// a plane [., ., H, slots, D]. With CODED it stores codes, and a scale for the row.
#include rows

#param first_slot: u32
#param slot_count: u32
#param largest: f32
#loose x
#table slots
#output plane
#if CODED
#output scales
#end

alias Partial = u32;
fn combined(a: u32, b: u32) -> u32 { return max(a, b); }

// As the cache's dtype would hold it.
fn token(row: vec4<u32>, i: u32) -> f32 {
    return bitcast<f32>(widen_$dtype(narrow_$dtype(bitcast<u32>(x_load(x_at(row, i)))), 0u));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let share = share_of(group_at(thread.place, thread.grid), thread.local.x);
    let slot = bitcast<u32>(slots[slots_at(share.row, 0u)]) - p.first_slot;  // Padding is -1.
    let size = select(0u, share.length, slot < p.slot_count);
    let place = vec4(share.row.xyz, slot);
    #if CODED
    var amax = 0u;  // As bits, where NaN is the largest of all.
    for (var i = share.lane; i < size; i += p.lanes) { amax = max(amax, size_bits(token(share.row, i))); }
    amax = across_row(share, amax);
    let scale = select(from_bits(NAN), rounded(bitcast<f32>(amax) / p.largest), amax < INFINITY);
    let has_codes = amax < INFINITY && scale > 0.0;
    if (share.leads && size > 0u) { scales_store(scales_at(place, 0u), scale); }
    #end
    for (var first = 4u * share.lane; first < size; first += 4u * p.lanes) {
        var values = vec4(0.0);
        #unroll c < 4 {
            let i = min(first + c, size - 1u);
            #if CODED
            values[c] = select(0.0, token(share.row, i) / scale, has_codes);
            #else
            values[c] = x_load(x_at(share.row, i));
            #end
        }
        plane_store_quad(plane_at(place, first), p.plane_step, size - first, values);
    }
}
