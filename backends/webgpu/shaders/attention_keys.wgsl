// Which keys a task has, and where they lie.
//
// k, v and their scales are [B, Hkv, pages, slots, D]. Without pages, all keys lie in one.
//
// With LISTED, a task has one query, and counts entries of that query's list in place of keys.
#include attention_rows
#include team

#param keys: u32
#param first_key: u32  // counted from the task's first
#param alignment: u32  // Tiles start at its multiples, however many keys they then skip. A power of two.
#param page_count: u32  // These four say which part of k and v is bound.
#param first_page: u32
#param slot_count: u32
#param first_slot: u32
#param page_size: u32  // or 0
#param positions: u32  // the column of `sequences` where keys' positions start, or 0
#param resumes: u32  // whether the partial results already hold earlier keys
#quads k
#quads v
#if CODED
#input k_scales
#input v_scales
#end
#table sequences
#if LISTED
#integers listed  // from sorted_keys.wgsl
#end

const NO_SLOT = 0xffffffffu;
const NO_KEY = 0x7fffffffu;

struct Sequence {
    at: u32,  // its line of the table
    first_query: i32,  // as in `Task`
    least_distance: i32,  // a key is visible where its position less the query's index lies between these
    greatest_distance: i32,
    first_slot: u32,
    first: u32,  // this workgroup's keys
    stop: u32,
}

// The keys that any of a tile's rows may see are dealt to its splits, `together` at a time. A
// schedule has dealt them already.
fn sequence_of(task: Task, together: u32) -> Sequence {
    let at = sequences_at(vec4(task.sequence, 0u, 0u, 0u), 0u);
    let least_distance = sequences[at + LEAST_DISTANCE];
    let greatest_distance = sequences[at + GREATEST_DISTANCE];
    let first_slot = sequences[at + FIRST_SLOT];
    let earliest = task.first_query + i32(index_of_row(task, 0u).w);
    let latest = task.first_query + i32(index_of_row(task, ROWS - 1u).w);
    var first = i32(task.first_key + p.first_key);
    var stop = min(first + i32(p.keys), i32(task.key_stop));
    if (!LISTED) { stop = min(stop, sequences[at + KEY_COUNT]); }
    if (!LISTED && p.page_size == 0u) {
        first = max(first, i32(p.first_slot) - first_slot);
        stop = min(stop, i32(p.first_slot + p.slot_count) - first_slot);
    }
    if (!LISTED && p.positions == 0u) {
        first = max(first, (earliest + least_distance) & -i32(p.alignment));
        stop = min(stop, latest + greatest_distance + 1);
    }
    stop = select(max(first, stop), first, earliest >= sequences[at + QUERY_COUNT]);
    let each = (u32(stop - first) + together * p.tasks.z - 1u) / (together * p.tasks.z) * together;
    let start = u32(first) + select(task.split * each, 0u, p.is_packed != 0u);
    return Sequence(
        at, task.first_query, least_distance, greatest_distance, u32(first_slot),
        start, min(u32(stop), start + each),
    );
}

// The key at one of a task's entries, or NO_KEY if that isn't this workgroup's.
fn key_of(task: Task, sequence: Sequence, entry: u32) -> u32 {
    if (entry >= sequence.stop) { return NO_KEY; }
    #if LISTED
    let key = listed[listed_at(index_of_row(task, 0u), entry)];
    return select(NO_KEY, u32(key), key < sequences[sequence.at + KEY_COUNT]);
    #else
    return entry;
    #end
}

// A key's index in k and v. Its slot is NO_SLOT for NO_KEY, and in a part of the pool that isn't bound.
fn place_of(task: Task, sequence: Sequence, key: u32) -> vec4<u32> {
    if (key == NO_KEY) { return vec4(NO_SLOT); }
    var page = 0u;
    var slot = sequence.first_slot + key;
    if (p.page_size != 0u) {
        let column = slot / p.page_size;
        page = u32(sequences[sequence.at + PAGES + column]) - p.first_page;
        slot -= column * p.page_size;
    }
    slot -= p.first_slot;
    let is_bound = page < p.page_count && slot < p.slot_count;
    return vec4(task.sequence, task.head, page, select(NO_SLOT, slot, is_bound));
}

// Where a key's elements start in k and in v, or NO_SLOT.
fn starts_of(place: vec4<u32>) -> vec2<u32> {
    return select(vec2(k_at(place, 0u), v_at(place, 0u)), vec2(NO_SLOT), place.w == NO_SLOT);
}

// These give zeros for NO_SLOT, since a slot that holds no token may hold NaN.
fn key_quad(start: u32, n: u32) -> vec4<f32> {
    if (start == NO_SLOT) { return vec4(0.0); }
    return k_quad(start, n, p.head_dim);
}

fn value_quad(start: u32, n: u32) -> vec4<f32> {
    if (start == NO_SLOT) { return vec4(0.0); }
    return v_quad(start, n, p.value_dim);
}

// Of K and of V.
fn scales_of(place: vec4<u32>) -> vec2<f32> {
    #if CODED
    if (place.w != NO_SLOT) {
        return vec2(k_scales_load(k_scales_at(place, 0u)), v_scales_load(v_scales_at(place, 0u)));
    }
    #end
    return vec2(1.0);
}

#if CENTERED
#param first_sequence: u32  // These two place this dispatch's piece within the whole call.
#param first_kv_head: u32
#quads centers
#table center_runs

// The entries of `center_runs`. After each sequence's bounds come the centers' first keys.
const CENTERS_OFFSET = 0u;
const HEAD_STRIDE = 1u;
const CENTER_STRIDE = 2u;
const FIRST_KEYS_AT = 3u;
const BOUNDS = 4u;

// Where the elements of a key's center start.
fn center_of(task: Task, key: u32) -> u32 {
    let bounds_at = BOUNDS + p.first_sequence + task.sequence;
    let first_keys_at = center_runs[FIRST_KEYS_AT];
    var low = center_runs[bounds_at];
    var high = center_runs[bounds_at + 1u];
    while (high - low > 1) {
        let middle = (low + high) / 2;
        if (u32(center_runs[first_keys_at + middle]) <= key) { low = middle; } else { high = middle; }
    }
    let head = i32(p.first_kv_head + task.head);
    return u32(center_runs[CENTERS_OFFSET] + head * center_runs[HEAD_STRIDE] + low * center_runs[CENTER_STRIDE]);
}

fn center_quad(start: u32, n: u32) -> vec4<f32> { return centers_quad(start, n, p.head_dim); }
#end

// A row's (row_max, row_sum) joined to those stored at `at`, and then the factors that bring the new
// sums and the earlier ones to that maximum.
fn joined(at: u32, row_max: f32, row_sum: f32, resumes: bool) -> vec4<f32> {
    if (!resumes) { return vec4(row_max, row_sum, 1.0, 0.0); }
    let earlier = scratch_load(at + quads_in(p.value_dim));
    let top = max(row_max, earlier.x);
    let factors = weights_of(vec4(row_max, earlier.x, top, top), vec4(top)).xy;
    return vec4(top, dot(factors, vec2(row_sum, earlier.y)), factors);
}

fn add_to_partial(at: u32, sum: vec4<f32>, factors: vec2<f32>, resumes: bool) {
    var value = sum * factors.x;
    if (resumes) { value += scratch_load(at) * factors.y; }
    scratch_store(at, value);
}
