// Attention for a few rows, which is bound by reading K and V. They are read once and in place.
//
// A tile has four rows, which are the components of a vector. Each team keeps a softmax of its own
// over eight keys of every 64. With subgroups the loop has no barrier.
// A thread sums QUADS_EACH quads of V.
#include attention_keys
#include attention_scores
#include attention_products

#if OPTIONS
fn query_at(task: Task, row: u32, d: u32) -> f32 { return scratch_load(packed_at(task, d / 4u, row))[d % 4u]; }
#else
#loose q
fn query_at(task: Task, row: u32, d: u32) -> f32 { return q_load(q_at(index_of_row(task, row), d)); }
#end

const TEAMS = THREADS / TEAM;

// q as [dimension] of rows. Later the teams meet here.
var<workgroup> staged: array<vec4<f32>, MAX_HEAD_DIM>;
var<workgroup> team_maxes: array<vec4<f32>, TEAMS>;
var<workgroup> team_sums: array<vec4<f32>, TEAMS>;
var<workgroup> factors: array<vec2<f32>, ROWS>;

fn query_quads(task: Task, n: u32) -> mat4x4<f32> {
    let each = quads_in(p.head_dim);
    return mat4x4(staged[n], staged[each + n], staged[2u * each + n], staged[3u * each + n]);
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
    let sequence = sequence_of(task, THREADS);
    let lane = thread % TEAM;
    let head_quads = quads_in(p.head_dim);
    var rows = array<Row, ROWS>();
    #unroll r < ROWS {
        rows[r] = row_of(task, r);
    }
    let own_row = row_of(task, thread % ROWS);

    for (var d = thread; d < 4u * head_quads; d += THREADS) {
        var entries = vec4(0.0);
        if (d < p.head_dim) {
            #unroll r < ROWS {
                entries[r] = query_at(task, r, d);
            }
        }
        staged[d % 4u * head_quads + d / 4u] = entries;
    }
    workgroupBarrier();

    var sums = array<array<vec4<f32>, ROWS>, QUADS_EACH>();
    var row_maxes = vec4(LOWEST);
    var row_sums = vec4(0.0);  // Over this thread's own keys.
    var tile = next_tile(sequence, own_row, sequence.first);
    for (; tile < sequence.stop; tile = next_tile(sequence, own_row, tile + THREADS)) {
        let key = key_of(task, sequence, tile + thread);
        let place = place_of(task, sequence, key);
        let starts = starts_of(place);
        let scales = scales_of(place);
        var scores = products_of(task, key, starts.x, scales.x);
        #unroll r < ROWS {
            scores[r] = score_of(sequence, rows[r], key, place.w != NO_SLOT, scores[r]);
        }

        var top = max(row_maxes, scores);
        #unroll bit < 3 {
            top = max(top, swapped(top, 1u << bit));
        }
        let fades = weights_of(row_maxes, top);
        let weights = weights_of(scores, top);
        row_maxes = top;
        row_sums = row_sums * fades + weights;
        #unroll n < QUADS_EACH {
            #unroll r < ROWS {
                sums[n][r] *= fades[r];
            }
        }

        let value_starts = gathered(starts.y);
        var own = weights * scales.y;
        if (OPTIONS && p.drop_threshold != 0u) {
            #unroll r < ROWS {
                own[r] *= dropout_factor(rows[r], key);
            }
        }
        own = marked(own, scores);
        offer(own);
        #unroll j < 8 {
            let scaled = offered_by(j, own);
            #unroll n < QUADS_EACH {
                let values = value_quad(value_starts[j], n * TEAM + lane);
                #unroll r < ROWS {
                    sums[n][r] = add_if_visible(sums[n][r], scaled[r], values);
                }
            }
        }
    }

    // The teams' softmaxes become one.
    #unroll bit < 3 {
        row_sums += swapped(row_sums, 1u << bit);
    }
    if (lane == 0u) {
        team_maxes[thread / TEAM] = row_maxes;
        team_sums[thread / TEAM] = row_sums;
    }
    workgroupBarrier();
    var top = row_maxes;
    for (var team = 0u; team < TEAMS; team++) { top = max(top, team_maxes[team]); }
    let fades = weights_of(row_maxes, top);
    if (thread < task.rows) {
        var row_sum = 0.0;
        for (var team = 0u; team < TEAMS; team++) {
            row_sum += team_sums[team][thread] * weight_of(team_maxes[team][thread], top[thread]);
        }
        let state = joined(partial_at(task, thread), top[thread], row_sum, p.resumes != 0u);
        scratch_store(partial_at(task, thread) + quads_in(p.value_dim), state);
        factors[thread] = state.zw;
    }
    for (var first = 0u; first < quads_in(p.value_dim); first += TEAM) {
        #unroll r < ROWS {
            staged[r * THREADS + thread] = sums[0][r] * fades[r];
        }
        workgroupBarrier();
        let row = thread / TEAM;
        if (row < task.rows && first + lane < quads_in(p.value_dim)) {
            var sum = vec4(0.0);
            for (var team = 0u; team < TEAMS; team++) { sum += staged[row * THREADS + team * TEAM + lane]; }
            add_to_partial(partial_at(task, row) + first + lane, sum, factors[row], p.resumes != 0u);
        }
        workgroupBarrier();
        // The quads move up, since an index that isn't constant would take `sums` out of registers.
        #unroll n < QUADS_EACH {
            sums[n] = sums[(n + 1u) % QUADS_EACH];
        }
    }
}
