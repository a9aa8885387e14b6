// The sum or maximum of each row.
#include operators
#include rows

#param start: u32  // the wide value that changes nothing
#input x
#output y

alias Partial = u32;
fn combined(a: u32, b: u32) -> u32 { return $function(a, b); }

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let share = share_of(group_at(thread.place, thread.grid), thread.local.x);
    var value = p.start;
    for (var i = share.lane; i < share.length; i += p.lanes) {
        value = combined(value, x_wide(x_at(share.row, i)));
    }
    value = across_row(share, value);
    if (share.leads) { y_put(y_at(share.row, 0u), value); }
}
