// layer_norm (CENTRED) and rms_norm.
#include moments

#loose weight
#loose bias
#output y

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let share = share_of(group_at(thread.place, thread.grid), thread.local.x);
    let normaliser = moments(share).normaliser;
    for (var first = 4u * share.lane; first < share.length; first += 4u * p.lanes) {
        var values = vec4(0.0);
        #unroll c < 4 {
            let i = min(first + c, share.length - 1u);
            let unit = normalised(x_load(x_at(share.row, i)), normaliser);
            let scaled = unit * weight_or(1.0, weight_at(share.row, i));
            values[c] = scaled + bias_or(0.0, bias_at(share.row, i));
        }
        y_store_quad(y_at(share.row, first), p.y_last_stride, share.length - first, values);
    }
}
