// Sorts each line of `key_indices` and drops its repeats. Entries that mean no key come last.
//
// A workgroup takes one line. It marks the line's keys in a bitmap, SPAN keys at a time, and then
// writes out the bits that are set.

#param shape: vec4<u32>
#param length: u32
#param spans: u32
#input given
#output listed

const WORDS_EACH = SPAN / 32u / THREADS;

var<workgroup> marks: array<atomic<u32>, SPAN / 32u>;
var<workgroup> counts: array<u32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
) {
    let group = group_at(place, grid);
    if (group >= p.groups) { return; }
    let line = unravel(group, p.shape);
    let words = vec2(thread, thread + 1u) * WORDS_EACH;
    var written = 0u;
    for (var span = 0u; span < p.spans; span++) {
        for (var n = words.x; n < words.y; n++) { atomicStore(&marks[n], 0u); }
        workgroupBarrier();
        for (var i = thread; i < p.length; i += THREADS) {
            let key = given_wide(given_at(line, i)) - span * SPAN;
            if (key < SPAN) { atomicOr(&marks[key / 32u], 1u << (key % 32u)); }
        }
        workgroupBarrier();

        var own = 0u;
        for (var n = words.x; n < words.y; n++) { own += countOneBits(atomicLoad(&marks[n])); }
        var so_far = own;
        for (var apart = 1u; apart < THREADS; apart *= 2u) {
            counts[thread] = so_far;
            workgroupBarrier();
            if (thread >= apart) { so_far += counts[thread - apart]; }
            workgroupBarrier();
        }
        counts[thread] = so_far;
        workgroupBarrier();

        var at = written + so_far - own;
        written += counts[THREADS - 1u];
        for (var n = words.x; n < words.y; n++) {
            for (var bits = atomicLoad(&marks[n]); bits != 0u; bits &= bits - 1u) {
                listed_put(listed_at(line, at), span * SPAN + 32u * n + firstTrailingBit(bits));
                at++;
            }
        }
    }
    for (var i = written + thread; i < p.length; i += THREADS) { listed_put(listed_at(line, i), 0x7fffffffu); }
}
