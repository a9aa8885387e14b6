// y = a @ b + addend, where a has few rows. Axes: two of batch, m, n and k.
//
// One "row" of work is four outputs, so each quad of a that is read meets four quads of b. Its
// index is (batch, batch, n / 4, m), which has the rows of a read the same part of b together.
#include rows

#param columns: u32
#quads a
#quads b
#loose addend
#output y

alias Partial = vec4<f32>;
fn combined(left: Partial, right: Partial) -> Partial { return left + right; }

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let share = share_of(group_at(thread.place, thread.grid), thread.local.x);
    let first = vec4(share.row.xyw, 4u * share.row.z);
    let a_row = a_at(first, 0u);
    var b_rows = vec4(0u);
    #unroll c < 4 {
        b_rows[c] = b_at(vec4(first.xyz, min(first.w + c, p.columns - 1u)), 0u);
    }
    var sums = vec4(0.0);
    for (var n = share.lane; 4u * n < share.length; n += p.lanes) {
        let left = a_quad(a_row, n, p.length);
        #unroll c < 4 {
            sums[c] += dot(left, b_quad(b_rows[c], n, p.length));
        }
    }
    sums = across_row(share, sums);
    if (!share.leads) { return; }
    #unroll c < 4 {
        sums[c] += addend_or(0.0, addend_at(vec4(first.xyz, min(first.w + c, p.columns - 1u)), 0u));
    }
    y_store_quad(y_at(first, 0u), p.y_strides.w, p.columns - first.w, sums);
}
