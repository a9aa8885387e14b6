// A register-tiled matrix product. The kernel defines `left` and `right`, which fetch an element,
// and `emit`, which takes four neighbours in a row of the result.
//
// 128 threads make a 64 x 64 tile, each 8 x 4 of it, from 16 values of k at a time in workgroup
// memory. Each costs a thread three vector reads and 32 multiply-adds.

#param tiles: vec4<u32>  // two axes of batch, tiles down, tiles across
#param rows: u32
#param columns: u32
#param depth: u32
#param left_runs_along_k: u32
#param right_runs_along_k: u32

const SIDE = 64u;
const DEPTH = 16u;
const PITCH = SIDE / 4u + 1u;  // Padded against bank conflicts.

var<workgroup> left_tile: array<vec4<f32>, DEPTH * PITCH>;
var<workgroup> right_tile: array<vec4<f32>, DEPTH * PITCH>;

// (k, quad) of a tile, so that neighbouring threads fetch neighbouring memory.
fn fetched_by(item: u32, runs_along_k: u32) -> vec2<u32> {
    let place = vec2(item % 16u, item / 16u);
    return select(place.yx, place, runs_along_k != 0u);
}

@compute @workgroup_size(128)
fn main(
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_at(place, grid);
    if (group >= p.groups) { return; }
    let tile = unravel(group, p.tiles);
    let corner = tile.zw * SIDE;
    let down = thread / 16u;
    let across = thread % 16u;

    var sums = array<vec4<f32>, 8>();
    for (var first = 0u; first < p.depth; first += DEPTH) {
        for (var item = thread; item < 256u; item += 128u) {
            let a = fetched_by(item, p.left_runs_along_k);
            let b = fetched_by(item, p.right_runs_along_k);
            var a_quad = vec4(0.0);
            var b_quad = vec4(0.0);
            #unroll c < 4 {
                let m = corner.x + 4u * a.y + c;
                let n = corner.y + 4u * b.y + c;
                if (m < p.rows && first + a.x < p.depth) { a_quad[c] = left(tile.xy, m, first + a.x); }
                if (n < p.columns && first + b.x < p.depth) { b_quad[c] = right(tile.xy, first + b.x, n); }
            }
            left_tile[a.x * PITCH + a.y] = a_quad;
            right_tile[b.x * PITCH + b.y] = b_quad;
        }
        workgroupBarrier();
        // Summed apart first, so that rounding grows more slowly with the depth.
        var recent = array<vec4<f32>, 8>();
        for (var k = 0u; k < min(DEPTH, p.depth - first); k++) {
            let b_quad = right_tile[k * PITCH + across];
            #unroll upper < 2 {
                let a_quad = left_tile[k * PITCH + 2u * down + upper];
                #unroll r < 4 {
                    recent[4u * upper + r] = fma(vec4(a_quad[r]), b_quad, recent[4u * upper + r]);
                }
            }
        }
        #unroll r < 8 {
            sums[r] += recent[r];
        }
        workgroupBarrier();
    }

    // Out through workgroup memory, so that neighbouring threads write neighbouring elements.
    for (var part = 0u; part < 4u; part++) {
        if (down / 2u == part) {
            #unroll r < 8 {
                left_tile[(down % 2u * 8u + r) * PITCH + across] = sums[r];
            }
        }
        workgroupBarrier();
        for (var item = thread; item < 4u * SIDE; item += 128u) {
            let m = corner.x + 16u * part + item / 16u;
            let n = corner.y + item % 16u * 4u;
            if (m >= p.rows || n >= p.columns) { break; }
            emit(tile.xy, m, n, left_tile[item / 16u * PITCH + item % 16u]);
        }
        workgroupBarrier();
    }
}
