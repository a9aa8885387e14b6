// The mean and variance of a row of x. Without CENTRED, 0 and the mean square.
#include rows

#input x

alias Partial = f32;
fn combined(a: f32, b: f32) -> f32 { return a + b; }

fn moments(share: Share) -> vec2<f32> {
    var mean = 0.0;
    #if CENTRED
    for (var i = share.lane; i < share.length; i += p.lanes) { mean += x_load(x_at(share.row, i)); }
    mean = across_row(share, mean) / f32(p.length);
    #end
    var squares = 0.0;
    for (var i = share.lane; i < share.length; i += p.lanes) {
        let centred = x_load(x_at(share.row, i)) - mean;
        squares += centred * centred;
    }
    return vec2(mean, across_row(share, squares) / f32(p.length));
}
