// Decoding on wide heads that many rows share, such as latent attention's 576 and 512.
//
// A workgroup has 16 rows and takes 32 keys at a time. Each of its 16 teams scores eight of those
// for four rows. The weights then meet in workgroup memory, and each thread sums one quad of V for
// all the rows. So a score is computed once for up to 512 value dimensions.
#include attention_keys
#include attention_scores
#include attention_products

const KEYS = 32u;
const ROW_QUADS = ROWS / 4u;
const TEAMS = THREADS / TEAM;

var<workgroup> team_maxes: array<vec4<f32>, TEAMS>;
var<workgroup> team_sums: array<vec4<f32>, TEAMS>;
var<workgroup> tile_weights: array<array<vec4<f32>, ROW_QUADS>, KEYS>;
var<workgroup> tile_fades: array<vec4<f32>, ROW_QUADS>;
var<workgroup> value_starts: array<u32, KEYS>;
var<workgroup> factors: array<vec2<f32>, ROWS>;

fn own_row_quad() -> u32 { return thread_index / TEAM % ROW_QUADS; }

fn query_quads(task: Task, n: u32) -> mat4x4<f32> {
    let at = packed_at(task, n, 4u * own_row_quad());
    return transpose(mat4x4(scratch_load(at), scratch_load(at + 1u), scratch_load(at + 2u), scratch_load(at + 3u)));
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group_place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_id) local: vec3<u32>,
    member: Member,
) {
    let group = group_at(group_place, grid);
    if (group >= p.groups) { return; }
    let thread = local.x;
    join_team(thread, member);
    let task = task_at(unravel(group, p.tasks));
    let sequence = sequence_of(task, KEYS);
    let team = thread / TEAM;
    let row_quad = own_row_quad();
    let own_key = team / ROW_QUADS * TEAM + thread % TEAM;
    var rows = array<Row, 4>();
    #unroll r < 4 {
        rows[r] = row_of(task, 4u * row_quad + r);
    }
    let own_row = row_of(task, thread % ROWS);

    var sums = array<vec4<f32>, ROWS>();
    var row_maxes = vec4(LOWEST);
    var row_sums = vec4(0.0);  // Over this thread's own keys.
    var tile = next_tile(sequence, own_row, sequence.first);
    for (; tile < sequence.stop; tile = next_tile(sequence, own_row, tile + KEYS)) {
        let key = key_of(task, sequence, tile + own_key);
        let place = place_of(task, sequence, key);
        let starts = starts_of(place);
        let scales = scales_of(place);
        var scores = products_of(task, key, starts.x, scales.x);
        #unroll r < 4 {
            scores[r] = score_of(sequence, rows[r], key, place.w != NO_SLOT, scores[r]);
        }

        var top = max(row_maxes, scores);
        #unroll bit < 3 {
            top = max(top, swapped(top, 1u << bit));
        }
        if (thread % TEAM == 0u) { team_maxes[team] = top; }
        workgroupBarrier();
        #unroll other < 4 {
            top = max(top, team_maxes[other * ROW_QUADS + row_quad]);
        }
        let fades = weights_of(row_maxes, top);
        let weights = weights_of(scores, top);
        row_maxes = top;
        row_sums = row_sums * fades + weights;
        var own = weights * scales.y;
        if (OPTIONS && p.drop_threshold != 0u) {
            #unroll r < 4 {
                own[r] *= dropout_factor(rows[r], key);
            }
        }
        tile_weights[own_key][row_quad] = marked(own, scores);
        if (own_key == 0u) { tile_fades[row_quad] = fades; }
        if (row_quad == 0u) { value_starts[own_key] = starts.y; }
        workgroupBarrier();

        #unroll r < ROWS {
            sums[r] *= tile_fades[r / 4u][r % 4u];
        }
        // As in the flash shader, entries of V that aren't finite wait for a second pass.
        var keys_again = 0u;
        for (var j = 0u; j < KEYS; j++) {
            let quad = value_quad(value_starts[j], thread);
            keys_again = select(j + 1u, keys_again, all(are_finite(quad)));
            let values = select(vec4(0.0), quad, are_finite(quad));
            let by_row = tile_weights[j];
            #unroll r < ROWS {
                sums[r] = fma(vec4(by_row[r / 4u][r % 4u]), values, sums[r]);
            }
        }
        for (var j = 0u; j < keys_again; j++) {
            let quad = value_quad(value_starts[j], thread);
            let others = select(quad, vec4(0.0), are_finite(quad));
            let by_row = tile_weights[j];
            #unroll r < ROWS {
                sums[r] = add_if_visible(sums[r], by_row[r / 4u][r % 4u], others);
            }
        }
    }

    #unroll bit < 3 {
        row_sums += swapped(row_sums, 1u << bit);
    }
    if (thread % TEAM == 0u) {
        team_maxes[team] = row_maxes;
        team_sums[team] = row_sums;
    }
    workgroupBarrier();
    if (thread < task.rows) {
        var row_sum = 0.0;
        #unroll other < 4 {
            row_sum += team_sums[other * ROW_QUADS + thread / 4u][thread % 4u];
        }
        let state = joined(partial_at(task, thread), team_maxes[thread / 4u][thread % 4u], row_sum, p.resumes != 0u);
        scratch_store(partial_at(task, thread) + quads_in(p.value_dim), state);
        factors[thread] = state.zw;
    }
    workgroupBarrier();
    for (var r = 0u; r < task.rows && thread < quads_in(p.value_dim); r++) {
        add_to_partial(partial_at(task, r) + thread, sums[0], factors[r], p.resumes != 0u);
        // The rows move up, since an index that isn't constant would take `sums` out of registers.
        #unroll next < 15 {
            sums[next] = sums[next + 1u];
        }
    }
}
