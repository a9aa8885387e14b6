// For kernels that reduce rows. Four axes count the rows, and the fifth runs along them.
//
// `lanes` threads share a row. They are `lane_gap` apart in the workgroup, so that neighbouring
// threads read neighbouring memory whichever way the rows lie. The kernel defines `Partial`.

#param shape: vec4<u32>
#param rows: u32
#param length: u32
#param lanes: u32
#param lane_gap: u32

var<workgroup> partials: array<Partial, THREADS>;

struct Share {
    row: vec4<u32>,
    lane: u32,
    length: u32,  // 0 for a thread past the last row, which must still meet the barriers
    leads: bool,  // true for one thread of each row
    thread: u32,
}

fn share_of(group: u32, thread: u32) -> Share {
    let within = thread % p.lane_gap + thread / (p.lane_gap * p.lanes) * p.lane_gap;
    let row = group * (THREADS / p.lanes) + within;
    let lane = thread / p.lane_gap % p.lanes;
    let exists = row < p.rows;
    let index = unravel(min(row, p.rows - 1u), p.shape);
    return Share(index, lane, select(0u, p.length, exists), exists && lane == 0u, thread);
}

// Every lane's value, combined by the kernel's `combined` in a tree.
fn across_row(share: Share, own: Partial) -> Partial {
    var value = own;
    for (var apart = p.lane_gap; apart < p.lane_gap * p.lanes; apart *= 2u) {
        partials[share.thread] = value;
        workgroupBarrier();
        value = combined(value, partials[share.thread ^ apart]);
        workgroupBarrier();
    }
    return value;
}
