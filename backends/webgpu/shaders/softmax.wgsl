// softmax, log_softmax (LOG) and softmax_scaled_masked (MASKED), in three passes over a row.
#include math
#include rows

#param scale: f32
#input x
#if MASKED
#loose mask
#loose bias
#end
#output y

// A maximum and two sums, so that one tree serves every pass.
alias Partial = vec3<f32>;
fn combined(a: Partial, b: Partial) -> Partial { return vec3(larger(a.x, b.x), a.yz + b.yz); }

fn score(row: vec4<u32>, i: u32) -> f32 {
    let value = x_load(x_at(row, i));
    #if MASKED
    let bias = bias_or(0.0, bias_at(row, i));
    let is_hidden = is_minus_infinity(bias) || (has_mask() && !mask_flag(mask_at(row, i)));
    return select(rounded(value * p.scale + bias), minus_infinity(), is_hidden);
    #else
    return value;
    #end
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let share = share_of(group_at(thread.place, thread.grid), thread.local.x);
    var row_max = LOWEST;
    for (var i = share.lane; i < share.length; i += p.lanes) {
        row_max = larger(row_max, score(share.row, i));
    }
    row_max = across_row(share, vec3(row_max, 0.0, 0.0)).x;

    // Leaving the maximum's own 1 out of the sum keeps a log such as -1e-13 accurate.
    var sums = vec2(0.0);
    for (var i = share.lane; i < share.length; i += p.lanes) {
        let shifted = score(share.row, i) - row_max;
        sums += select(vec2(0.0, exp_of(shifted)), vec2(1.0, 0.0), size_bits(shifted) == 0u);
    }
    sums = across_row(share, vec3(0.0, sums)).yz;
    let is_empty = size_bits(sums.x + sums.y) == 0u;
    let log_sum = log1p_of(rounded(sums.x - 1.0) + sums.y);

    for (var first = 4u * share.lane; first < share.length; first += 4u * p.lanes) {
        var values = vec4(0.0);
        #unroll c < 4 {
            let shifted = rounded(score(share.row, min(first + c, share.length - 1u)) - row_max);
            let value = select(exp_of(shifted) / (sums.x + sums.y), shifted - log_sum, LOG);
            values[c] = select(value, select(from_bits(NAN), 0.0, MASKED), is_empty);
        }
        y_store_quad(y_at(share.row, first), p.y_last_stride, share.length - first, values);
    }
}
