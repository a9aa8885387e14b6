// Lays q out for the flash kernel, which reads it again for every tile of keys.
#include attention_rows

#param count: u32
#loose q
#scratch packed

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let quads = quads_in(p.head_dim);
    let quad = n % quads;
    let row = n / quads % ROWS;
    let task = tile_at(n / quads / ROWS);
    var values = vec4(0.0);
    for (var c = 0u; c < min(4u, p.head_dim - 4u * quad); c++) {
        values[c] = q_load(q_at(index_of_row(task, row), 4u * quad + c));
    }
    packed[q_quad_at(task, quad, row)] = values;
}
