// Tiled attention with an online softmax, for many rows.
//
// A workgroup has 64 rows and WIDTH columns of 64 threads. Each column takes 32 keys of a tile, and
// then 64 of the value dimensions. Within a column, thread t *owns* row t, and a team computes the
// eight rows that its members own: a thread has 8 x 4 scores and 8 x 8 outputs in registers.
//
// K and V pass through workgroup memory in chunks, so one shader serves every head size. Scores go
// there too, and each row's owner takes their softmax with no reduction across a team.
//
// Only the finite entries of V go that way, since 0 times any other is NaN. A tile that has others
// is read again, to add them to the rows that see their keys.
#include attention_keys
#include attention_scores

const KEYS = 32u * WIDTH;
const RUN = 512u / KEYS;  // Tiles summed in registers. Rounding would pile up over many more.
const KEY_QUADS = KEYS / 4u;
const VALUE_QUADS = 16u * WIDTH;
const KEY_PITCH = KEYS + 1u;  // Both are padded against bank conflicts.
const ROW_PITCH = ROWS + 1u;

var<workgroup> chunk: array<vec4<f32>, 8u * KEY_PITCH>;  // 32 dimensions of K, or 16 keys of V
var<workgroup> scores: array<vec4<f32>, KEY_QUADS * ROW_PITCH>;  // [quad of keys, row]
var<workgroup> starts: array<vec2<u32>, KEYS>;  // of each key, in k and in v
var<workgroup> scales: array<vec2<f32>, KEYS>;
#if CENTERED
var<workgroup> center_starts: array<u32, KEYS>;
#end
var<workgroup> by_thread: array<f32, THREADS>;
var<workgroup> by_row: array<vec2<f32>, ROWS>;
var<workgroup> nonfinite_until: atomic<u32>;  // the end of the latest tile whose V isn't all finite

// A quad of q or of weights, from the owner of the team's row `r`. Without subgroups it is read
// again, which is cheaper than an exchange.
#if SUBGROUPS
fn query_quad(at: u32, r: u32, own: vec4<f32>) -> vec4<f32> { return offered_by(r, own); }
fn weight_quad(at: u32, r: u32, own: vec4<f32>) -> vec4<f32> { return offered_by(r, own); }
#else
fn query_quad(at: u32, r: u32, own: vec4<f32>) -> vec4<f32> { return scratch_load(at + r); }
fn weight_quad(at: u32, r: u32, own: vec4<f32>) -> vec4<f32> { return scores[at + r]; }
#end

fn tile_value_quad(key: u32, n: u32) -> vec4<f32> {
    let quad = value_quad(starts[key].y, n);
    if (CODED) { return quad * scales[key].y; }
    return quad;
}

// Adds at most RUN tiles from `start` on to the partial results, and gives the next one's start.
fn attend(task: Task, sequence: Sequence, own_row: Row, start: u32, resumes: bool, thread: u32) -> u32 {
    let column = thread / ROWS;
    let row = thread % ROWS;
    let lane = thread % TEAM;
    let team_row = row - lane;
    let head_quads = quads_in(p.head_dim);

    var sums = array<array<vec4<f32>, 2>, TEAM>();
    var row_max = LOWEST;
    var row_sum = 0.0;  // Over this column's keys.
    var tile = start;
    for (var tiles = 0u; tiles < RUN && tile < sequence.stop; tiles++) {
        if (thread < KEYS) {
            let place = place_of(task, sequence, key_of(task, sequence, tile + thread));
            starts[thread] = starts_of(place);
            if (CODED) { scales[thread] = scales_of(place); }
            #if CENTERED
            center_starts[thread] = center_of(task, tile + thread);
            #end
        }

        // q.k
        let key_quad_index = column * TEAM + lane;
        var products = array<vec4<f32>, TEAM>();
        for (var first = 0u; first < max(head_quads, 1u); first += 8u) {
            workgroupBarrier();
            for (var key = thread / TEAM; key < KEYS; key += THREADS / TEAM) {
                var quad = key_quad(starts[key].x, first + lane);
                if (CODED) { quad *= scales[key].x; }
                #if CENTERED
                quad += center_quad(center_starts[key], first + lane);
                #end
                chunk[lane * KEY_PITCH + key % 4u * KEY_QUADS + key / 4u] = quad;
            }
            workgroupBarrier();
            for (var n = 0u; n < min(8u, head_quads - first); n++) {
                let at = n * KEY_PITCH + key_quad_index;
                let keys = transpose(mat4x4(
                    chunk[at], chunk[at + KEY_QUADS], chunk[at + 2u * KEY_QUADS], chunk[at + 3u * KEY_QUADS]
                ));
                let q_at = packed_at(task, first + n, team_row);
                let own = scratch_load(q_at + lane);
                #unroll r < 8 {
                    products[r] = multiply_add(keys, query_quad(q_at, r, own), products[r]);
                }
            }
            // Sums leave the registers every 128 dimensions. Rounding would pile up over more.
            if (first % 32u == 24u || first + 8u >= head_quads) {
                #unroll r < 8 {
                    let at = key_quad_index * ROW_PITCH + team_row + r;
                    if (first >= 32u) { products[r] += scores[at]; }
                    scores[at] = products[r];
                    products[r] = vec4(0.0);
                }
            }
        }
        workgroupBarrier();

        // The softmax, by each row's owner in each column.
        var top = row_max;
        for (var n = column * 8u; n < column * 8u + 8u; n++) {
            var quad = scores[n * ROW_PITCH + row];
            #unroll c < 4 {
                let is_held = starts[4u * n + c].x != NO_SLOT;
                quad[c] = score_of(sequence, own_row, tile + 4u * n + c, is_held, quad[c]);
            }
            scores[n * ROW_PITCH + row] = quad;
            top = max(top, max(max(quad.x, quad.y), max(quad.z, quad.w)));
        }
        if (WIDTH > 1u) {
            by_thread[thread] = top;
            workgroupBarrier();
            top = max(top, by_thread[(thread + ROWS) % THREADS]);
        }
        let fade = weight_of(row_max, top);
        row_max = top;
        var added = vec4(0.0);
        for (var n = column * 8u; n < column * 8u + 8u; n++) {
            let quad = scores[n * ROW_PITCH + row];
            var weights = weights_of(quad, vec4(row_max));
            added += weights;
            if (OPTIONS && p.drop_threshold != 0u) {
                #unroll c < 4 {
                    weights[c] *= dropout_factor(own_row, tile + 4u * n + c);
                }
            }
            scores[n * ROW_PITCH + row] = marked(weights, quad);
        }
        row_sum = row_sum * fade + (added.x + added.y + added.z + added.w);
        if (column == 0u) { by_row[row].x = fade; }
        workgroupBarrier();
        #unroll r < 8 {
            let factor = by_row[team_row + r].x;
            sums[r][0] *= factor;
            sums[r][1] *= factor;
        }

        // weights.v
        for (var first = 0u; first < min(KEYS, sequence.stop - tile); first += 16u) {
            if (first > 0u) { workgroupBarrier(); }
            var is_finite = true;
            for (var item = thread; item < 16u * VALUE_QUADS; item += THREADS) {
                let quad = tile_value_quad(first + item / VALUE_QUADS, item % VALUE_QUADS);
                is_finite &= all(are_finite(quad));
                chunk[item] = select(vec4(0.0), quad, are_finite(quad));
            }
            if (!is_finite) { atomicStore(&nonfinite_until, tile + KEYS); }
            workgroupBarrier();
            for (var n = 0u; n < 4u; n++) {
                let weights_at = (first / 4u + n) * ROW_PITCH + team_row;
                let own = scores[weights_at + lane];
                var values = array<mat4x4<f32>, 2>();
                #unroll side < 2 {
                    let at = 4u * n * VALUE_QUADS + 16u * column + TEAM * side + lane;
                    values[side] = mat4x4(
                        chunk[at], chunk[at + VALUE_QUADS], chunk[at + 2u * VALUE_QUADS], chunk[at + 3u * VALUE_QUADS]
                    );
                }
                #unroll r < 8 {
                    let weights = weight_quad(weights_at, r, own);
                    sums[r][0] = multiply_add(values[0], weights, sums[r][0]);
                    sums[r][1] = multiply_add(values[1], weights, sums[r][1]);
                }
            }
        }
        let keys_again = select(0u, KEYS, atomicLoad(&nonfinite_until) == tile + KEYS);
        for (var key = 0u; key < keys_again; key++) {
            var others = array<vec4<f32>, 2>();
            #unroll side < 2 {
                let quad = tile_value_quad(key, 16u * column + TEAM * side + lane);
                others[side] = select(quad, vec4(0.0), are_finite(quad));
            }
            #unroll r < 8 {
                let weight = scores[key / 4u * ROW_PITCH + team_row + r][key % 4u];
                sums[r][0] = add_if_visible(sums[r][0], weight, others[0]);
                sums[r][1] = add_if_visible(sums[r][1], weight, others[1]);
            }
        }
        workgroupBarrier();
        tile = next_tile(sequence, own_row, tile + KEYS);
    }

    by_thread[thread] = row_sum;
    workgroupBarrier();
    if (thread < task.rows) {
        if (WIDTH > 1u) { row_sum += by_thread[(thread + ROWS) % THREADS]; }
        let state = joined(partial_at(task, row), row_max, row_sum, resumes);
        scratch_store(partial_at(task, row) + quads_in(p.value_dim), state);
        by_row[row] = state.zw;
    }
    workgroupBarrier();
    for (var r = 0u; r < TEAM; r++) {
        #unroll side < 2 {
            let quad = 16u * column + TEAM * side + lane;
            if (team_row + r < task.rows && quad < quads_in(p.value_dim)) {
                let at = partial_at(task, team_row + r) + quad;
                add_to_partial(at, sums[0][side], by_row[team_row + r], resumes);
            }
        }
        // The rows move up, since an index that isn't constant would take `sums` out of registers.
        #unroll next < 7 {
            sums[next] = sums[next + 1u];
        }
    }
    workgroupBarrier();
    return tile;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_id) local: vec3<u32>,
    member: Member,
) {
    let group = group_at(place, grid);
    if (group >= p.groups) { return; }
    let thread = local.x;
    join_team(thread, member);
    // The longest tasks go first. Under `causal` those are the last, but a schedule is sorted.
    let task = task_at(unravel(select(p.groups - 1u - group, group, p.is_packed != 0u), p.tasks));
    let sequence = sequence_of(task, KEYS);
    let own_row = row_of(task, thread % ROWS);
    var start = next_tile(sequence, own_row, sequence.first);
    // With no keys at all, a first dispatch still has to say so.
    for (var resumes = p.resumes != 0u; start < sequence.stop || !resumes; resumes = true) {
        start = attend(task, sequence, own_row, start, resumes, thread);
    }
}
