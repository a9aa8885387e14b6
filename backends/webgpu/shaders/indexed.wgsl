// take and put. The fifth axis of the array that is indexed holds the entries from `first` on; a
// dispatch leaves indices beyond them to the others.

#param shape: vec4<u32>
#param count: u32
#param first: u32
#param entries: u32
#input x
#input indices
#output y

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n >= p.count) { return; }
    let index = unravel(n, p.shape);
    let entry = indices_wide(indices_at(index, 0u)) - p.first;
    if (entry < p.entries) { y_put(y_at(index, entry), x_wide(x_at(index, entry))); }
}
