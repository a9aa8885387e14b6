// The geometry of convolution and pooling. Pairs are (down, across).

#param image: vec2<u32>
#param taps: vec2<u32>
#param stride: vec2<u32>
#param padding: vec2<u32>
#param dilation: vec2<u32>

// The pixel that a tap meets. In the padding before the image it wraps, and so lies past it too.
fn pixel_of(place: vec2<u32>, tap: vec2<u32>) -> vec2<u32> {
    return place * p.stride + tap * p.dilation - p.padding;
}

fn is_inside(pixel: vec2<u32>) -> bool { return all(pixel < p.image); }
fn row_and_column(n: u32, width: u32) -> vec2<u32> { return vec2(n / width, n % width); }
