// Says, for each thread, whether its team of eight neighbours lies in order within one subgroup.

#output y

@compute @workgroup_size(128)
fn main(
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) size: u32,
) {
    let first = subgroupShuffle(thread, lane & ~7u);
    y_put(thread, u32(size >= 8u && lane % 8u == thread % 8u && first == (thread & ~7u)));
}
