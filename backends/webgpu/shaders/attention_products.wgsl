// A team's scores for eight keys and four rows. Its lanes lie along the head dimension, so it reads
// a key as one run of memory. The shader defines `query_quads`, whose columns are dimensions.

// Half of the team keeps `low` and half `high`, each added to the other half's.
fn folded(low: vec4<f32>, high: vec4<f32>, apart: u32) -> vec4<f32> {
    let keeps_high = (thread_index & apart) != 0u;
    return select(low, high, keeps_high) + swapped(select(high, low, keeps_high), apart);
}

// Each thread gives a key, with its start in k and its scale, and gets that key's q.k.
fn products_of(task: Task, key: u32, start: u32, scale: f32) -> vec4<f32> {
    let key_starts = gathered(start);
    #if CENTERED
    let key_scales = gathered(bitcast<u32>(scale));
    let center_starts = gathered(center_of(task, key));
    #end
    var parts = array<vec4<f32>, TEAM>();
    for (var n = thread_index % TEAM; n < quads_in(p.head_dim); n += TEAM) {
        let queries = query_quads(task, n);
        #unroll r < 8 {
            var quad = key_quad(key_starts[r], n);
            #if CENTERED
            quad = quad * bitcast<f32>(key_scales[r]) + center_quad(center_starts[r], n);
            #end
            parts[r] = multiply_add(queries, quad, parts[r]);
        }
    }
    // Three folds leave each thread with the whole products of its own key.
    #unroll r < 4 {
        parts[r] = folded(parts[r], parts[r + 4u], 4u);
    }
    #unroll r < 2 {
        parts[r] = folded(parts[r], parts[r + 2u], 2u);
    }
    return folded(parts[0], parts[1], 1u) * select(scale, 1.0, CENTERED);
}
