// Both passes of attention's vjp. A workgroup *owns* 64 rows, and adds to their dq; or, with
// BY_KEYS, 64 keys, and adds to their dk and dv. So no two add to the same sum. The keys or rows
// that it meets, a tile at a time, are its *others*.
//
// A row or a key has two vectors: q or k, whose products are scores, and d_out or v, whose products
// are the weights' gradients. Threads share out the products as in attention_flash.wgsl.
//
// A pass by rows that `normalises` only finds base and sum for the rows whose lse is coarse. It is
// this same shader, since such scores are huge, and another rounding would change their weights.
#include attention_keys
#include attention_scores
#include attention_vjp_rows

#param owner_tiles: u32  // of each KV head
#param first_quad: u32  // of the gradients' columns that this dispatch makes
#param normalises: u32
#if BY_KEYS
#output dk
#output dv
#else
#output dq
#end

const SCORING = 0u;  // q or k
const WEIGHING = 1u;  // d_out or v
const OTHERS = 32u * WIDTH;
const RUN = 512u / OTHERS;  // Tiles summed in registers. Rounding would pile up over many more.
const OTHER_QUADS = OTHERS / 4u;
const COLUMN_QUADS = 16u * WIDTH;
const OTHER_PITCH = OTHERS + 1u;  // Both are padded against bank conflicts.
const OWN_PITCH = ROWS + 1u;

var<workgroup> chunk: array<vec4<f32>, 8u * OTHER_PITCH>;  // 32 dimensions of a tile, or 16 others
var<workgroup> pairs: array<vec4<f32>, OTHER_QUADS * OWN_PITCH>;  // [quad of others, owned]

alias Sums = array<array<vec4<f32>, 2>, TEAM>;

// Rows are numbered within their KV head. `head` is the task of that head's first tile.
fn task_of_row(head: Task, number: u32) -> Task {
    var task = head;
    task.tile += number / ROWS;
    task.first_row = number / ROWS * ROWS;
    task.rows = min(ROWS, p.run_rows - task.first_row);
    return task;
}

fn stop_of(are_keys: bool) -> u32 { return select(p.run_rows, p.first_key + p.keys, are_keys); }
fn quads_of(vector: u32) -> u32 { return quads_in(select(p.value_dim, p.head_dim, vector == SCORING)); }

// Where a vector of a key or a row starts. Past the last, the last stands in.
fn start_of(head: Task, is_key: bool, vector: u32, member: u32) -> u32 {
    let number = min(member, stop_of(is_key) - 1u);
    if (is_key) {
        let place = vec4(head.sequence, head.head, 0u, number - p.first_key);
        return select(v_at(place, 0u), k_at(place, 0u), vector == SCORING);
    }
    let task = task_of_row(head, number);
    return select(extra_at(task, D_OUT_QUADS, number % ROWS), packed_at(task, 0u, number % ROWS), vector == SCORING);
}

fn quad_of(is_key: bool, vector: u32, start: u32, n: u32) -> vec4<f32> {
    if (is_key && vector == SCORING) { return k_quad(start, n, p.head_dim); }
    if (is_key) { return v_quad(start, n, p.value_dim); }
    if (n >= quads_of(vector)) { return vec4(0.0); }
    return scratch_load(start + n * ROWS);
}

// Leaves in `pairs` the products of one vector of the owned with that of a tile's others.
fn multiply(head: Task, vector: u32, first_owned: u32, tile: u32, thread: u32) {
    let lane = thread % TEAM;
    let team_row = thread % ROWS - lane;
    let other_quad = thread / ROWS * TEAM + lane;
    let quads = quads_of(vector);
    let own_start = start_of(head, BY_KEYS, vector, first_owned + team_row + lane);
    var products = array<vec4<f32>, TEAM>();
    for (var first = 0u; first < max(quads, 1u); first += 8u) {
        workgroupBarrier();
        for (var other = thread / TEAM; other < OTHERS; other += THREADS / TEAM) {
            let start = start_of(head, !BY_KEYS, vector, tile + other);
            let at = lane * OTHER_PITCH + other % 4u * OTHER_QUADS + other / 4u;
            chunk[at] = quad_of(!BY_KEYS, vector, start, first + lane);
        }
        workgroupBarrier();
        for (var n = 0u; n < min(8u, quads - first); n++) {
            let at = n * OTHER_PITCH + other_quad;
            let others = transpose(mat4x4(
                chunk[at], chunk[at + OTHER_QUADS], chunk[at + 2u * OTHER_QUADS], chunk[at + 3u * OTHER_QUADS]
            ));
            let own = quad_of(BY_KEYS, vector, own_start, first + n);
            #unroll r < 8 {
                #if SUBGROUPS
                let quad = offered_by(r, own);
                #else
                let quad = quad_of(BY_KEYS, vector, start_of(head, BY_KEYS, vector, first_owned + team_row + r), first + n);
                #end
                products[r] = multiply_add(others, quad, products[r]);
            }
        }
        // Sums leave the registers every 32 dimensions. The forward pass may have summed in short
        // runs, and what a score has lost beside its lse shows in the weight.
        #unroll r < 8 {
            let at = other_quad * OWN_PITCH + team_row + r;
            if (first > 0u) { products[r] += pairs[at]; }
            pairs[at] = products[r];
            products[r] = vec4(0.0);
        }
    }
    workgroupBarrier();
}

// sums += pairs . one vector of the others, for its finite entries. Any other has spoilt `pairs`
// already, wherever it is seen.
fn accumulate(head: Task, vector: u32, tile: u32, thread: u32, sums: ptr<function, Sums>) {
    let lane = thread % TEAM;
    let team_row = thread % ROWS - lane;
    let count = select(0u, min(OTHERS, stop_of(!BY_KEYS) - tile), p.first_quad < quads_of(vector));
    for (var first = 0u; first < count; first += 16u) {
        workgroupBarrier();
        for (var item = thread; item < 16u * COLUMN_QUADS; item += THREADS) {
            let start = start_of(head, !BY_KEYS, vector, tile + first + item / COLUMN_QUADS);
            let quad = quad_of(!BY_KEYS, vector, start, p.first_quad + item % COLUMN_QUADS);
            chunk[item] = select(vec4(0.0), quad, are_finite(quad));
        }
        workgroupBarrier();
        for (var n = 0u; n < 4u; n++) {
            let factors_at = (first / 4u + n) * OWN_PITCH + team_row;
            let own = pairs[factors_at + lane];
            var entries = array<mat4x4<f32>, 2>();
            #unroll side < 2 {
                let at = 4u * n * COLUMN_QUADS + 16u * (thread / ROWS) + TEAM * side + lane;
                entries[side] = mat4x4(
                    chunk[at], chunk[at + COLUMN_QUADS], chunk[at + 2u * COLUMN_QUADS], chunk[at + 3u * COLUMN_QUADS]
                );
            }
            #unroll r < 8 {
                #if SUBGROUPS
                let factors = offered_by(r, own);
                #else
                let factors = pairs[factors_at + r];
                #end
                (*sums)[r][0] = multiply_add(entries[0], factors, (*sums)[r][0]);
                (*sums)[r][1] = multiply_add(entries[1], factors, (*sums)[r][1]);
            }
        }
    }
}

struct Query {
    row: Row,  // whose range is its span
    sequence: Sequence,  // which hides nothing, since the span has done that
    totals: vec4<f32>,
}

fn query_of(head: Task, number: u32) -> Query {
    let last = min(number, p.run_rows - 1u);
    let task = task_of_row(head, last);
    var row = row_of(task, last % ROWS);
    let span = scratch_words[extra_at(task, SPAN_QUAD, last % ROWS)];
    let takes_part = number == last && (BY_KEYS || p.normalises == 0u || span.z != 0u);
    row.start = span.x;
    row.stop = select(0u, min(span.y, stop_of(true)), takes_part);
    var sequence = Sequence(0u, 0, -0x7fffffff - 1, 0x7fffffff, 0u, 0u, 0u);
    #if OPTIONS
    let place = scratch_words[extra_at(task, PLACE_QUAD, last % ROWS)];
    sequence.at = sequences_at(vec4(place.x, 0u, 0u, 0u), 0u);
    sequence.first_query = i32(place.y) - i32(row.index.w);
    sequence.first_slot = place.z;
    row.first_slot = place.z;
    #end
    return Query(row, sequence, scratch_load(extra_at(task, TOTALS_QUAD, last % ROWS)));
}

fn unbounded(row: Row) -> Row {
    var result = row;
    result.start = 0u;
    result.stop = NO_KEY;
    return result;
}

fn score_in_span(query: Query, key: u32, product: f32) -> f32 {
    let is_held = key >= query.row.start && key < query.row.stop;
    return score_of(query.sequence, unbounded(query.row), key - query.sequence.first_slot, is_held, product);
}

// The gradient of q.k, but for the scale, and then the weight that multiplied v.
fn gradient_and_weight(query: Query, key: u32, product: f32, score: f32, d_weight: f32) -> vec2<f32> {
    var kept = 1.0;
    var slope = 1.0;
    if (OPTIONS && p.drop_threshold != 0u) { kept = dropout_factor(query.row, key - query.sequence.first_slot); }
    if (OPTIONS && p.softcap != 0.0) {
        let ratio = tanh_of(product * p.scale / p.softcap);
        slope = (1.0 - ratio) * (1.0 + ratio);
    }
    #if MODDED
    let own_key = key - query.sequence.first_slot;
    let given = unmodded_score(query.sequence, unbounded(query.row), own_key, !is_minus_infinity(score), product);
    slope *= mod_slope(mod_pair(query.row, own_key), given);
    #end
    let weight = weight_of(score, query.totals.x) / query.totals.y;
    let both = vec2(weight * (d_weight * kept - query.totals.z) * slope, weight * kept);
    return select(both, vec2(0.0), is_minus_infinity(score));
}

// Where the next tile of others starts: at the first from `start` on that meets one of the owned.
fn next_others(head: Task, own: Query, first_owned: u32, start: u32, thread: u32) -> u32 {
    let stop = stop_of(!BY_KEYS);
    #if BY_KEYS
    // Each thread searches every THREADS-th row.
    let key_stop = min(first_owned + ROWS, stop_of(true));
    while (own_nearest < stop) {
        if (own_nearest >= start && first_visible(query_of(head, own_nearest).row, first_owned, key_stop) < key_stop) { break; }
        own_nearest += THREADS;
    }
    #else
    if (own_nearest <= start) { own_nearest = first_visible(own.row, start, stop); }
    #end
    return nearest_of_all(stop);
}

#if BY_KEYS
fn add_to_gradient(head: Task, vector: u32, key: u32, column: u32, sum: f32) {
    let place = vec4(head.sequence, head.head, 0u, key - p.first_key);
    if (vector == SCORING) {
        let at = dk_at(place, column);
        dk_store(at, bitcast<f32>(dk_words[at]) + sum * p.scale);
    } else {
        let at = dv_at(place, column);
        dv_store(at, bitcast<f32>(dv_words[at]) + sum);
    }
}
#else
fn add_to_gradient(head: Task, vector: u32, number: u32, column: u32, sum: f32) {
    let at = dq_at(index_of_row(task_of_row(head, number), number % ROWS), column);
    dq_store(at, bitcast<f32>(dq_words[at]) + sum * p.scale);
}
#end

fn add_to_gradients(head: Task, vector: u32, first_owned: u32, thread: u32, sums: ptr<function, Sums>) {
    let lane = thread % TEAM;
    let size = select(p.value_dim, p.head_dim, vector == SCORING);
    for (var r = 0u; r < TEAM; r++) {
        let member = first_owned + thread % ROWS - lane + r;
        #unroll side < 2 {
            let first = 4u * (p.first_quad + 16u * (thread / ROWS) + TEAM * side + lane);
            #unroll c < 4 {
                if (member < stop_of(BY_KEYS) && first + c < size) {
                    add_to_gradient(head, vector, member, first + c, (*sums)[0][side][c]);
                }
            }
        }
        // The rows move up, since an index that isn't constant would take `sums` out of registers.
        #unroll next < 7 {
            (*sums)[next] = (*sums)[next + 1u];
        }
    }
}

// Adds at most RUN tiles from `start` on to the gradients, and gives the next one's start.
fn add_run(head: Task, own: Query, first_owned: u32, start: u32, thread: u32) -> u32 {
    let owned = first_owned + thread % ROWS;
    let first_pair = thread / ROWS * 8u * OWN_PITCH + thread % ROWS;  // of this thread's 8 quads
    let normalises = !BY_KEYS && p.normalises != 0u;
    var scoring_sums = Sums();
    var weighing_sums = Sums();
    var top = LOWEST;  // These two are of this thread's pairs, if it normalises.
    var total = 0.0;
    var tile = start;
    for (var tiles = 0u; tiles < RUN && tile < stop_of(!BY_KEYS); tiles++) {
        multiply(head, WEIGHING, first_owned, tile, thread);
        var queue = array<vec4<f32>, 8>();  // The weights' gradients leave it, and weights enter.
        #unroll n < 8 {
            queue[n] = pairs[first_pair + n * OWN_PITCH];
        }
        multiply(head, SCORING, first_owned, tile, thread);
        for (var n = 0u; n < 8u; n++) {
            var quad = pairs[first_pair + n * OWN_PITCH];
            var weights = vec4(0.0);
            var scores = vec4(0.0);
            #unroll c < 4 {
                let other = tile + thread / ROWS * 32u + 4u * n + c;
                #if BY_KEYS
                let query = query_of(head, other);
                #else
                let query = own;
                #end
                let key = select(other, owned, BY_KEYS);
                scores[c] = score_in_span(query, key, quad[c]);
                let both = gradient_and_weight(query, key, quad[c], scores[c], queue[0][c]);
                quad[c] = both.x;
                weights[c] = both.y;
            }
            if (normalises) {
                let higher = max(max(top, max(scores.x, scores.y)), max(scores.z, scores.w));
                total = total * weight_of(top, higher) + dot(weights_of(scores, vec4(higher)), vec4(1.0));
                top = higher;
            }
            pairs[first_pair + n * OWN_PITCH] = quad;
            #unroll next < 7 {
                queue[next] = queue[next + 1u];
            }
            queue[7] = weights;
        }
        if (!normalises) { accumulate(head, SCORING, tile, thread, &scoring_sums); }
        if (BY_KEYS) {
            workgroupBarrier();
            #unroll n < 8 {
                pairs[first_pair + n * OWN_PITCH] = queue[n];
            }
            accumulate(head, WEIGHING, tile, thread, &weighing_sums);
        }
        tile = next_others(head, own, first_owned, tile + OTHERS, thread);
    }
    if (normalises) {
        join_totals(head, own, owned, top, total, thread);
    } else {
        add_to_gradients(head, SCORING, first_owned, thread, &scoring_sums);
        if (BY_KEYS) { add_to_gradients(head, WEIGHING, first_owned, thread, &weighing_sums); }
    }
    return tile;
}

// Adds what each of a coarse row's threads has summed to the row's totals.
fn join_totals(head: Task, own: Query, number: u32, top: f32, total: f32, thread: u32) {
    pairs[thread] = vec4(top, total, 0.0, 0.0);
    workgroupBarrier();
    if (thread < ROWS && own.row.start < own.row.stop) {
        let at = extra_at(task_of_row(head, number), TOTALS_QUAD, number % ROWS);
        var totals = scratch_load(at);
        for (var column = 0u; column < WIDTH; column++) {
            let part = pairs[thread + column * ROWS];
            let higher = max(totals.x, part.x);
            totals.y = totals.y * weight_of(totals.x, higher) + part.y * weight_of(part.x, higher);
            totals.x = higher;
        }
        scratch_store(at, totals);
    }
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
    // The longest tasks go first. Under `causal` those are the last rows, and the first keys.
    let index = unravel(select(p.groups - 1u - group, group, BY_KEYS), vec4(p.tasks.xy, 1u, p.owner_tiles));
    let head = task_at(vec4(index.xy, 0u, 0u));
    let first_owned = index.w * ROWS + select(0u, p.first_key, BY_KEYS);
    let own = query_of(head, select(first_owned + thread % ROWS, 0u, BY_KEYS));
    own_nearest = select(0u, thread, BY_KEYS);
    var start = next_others(head, own, first_owned, select(p.first_key, 0u, BY_KEYS), thread);
    while (start < stop_of(!BY_KEYS)) { start = add_run(head, own, first_owned, start, thread); }
}
