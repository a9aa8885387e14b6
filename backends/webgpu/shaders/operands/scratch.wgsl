// Quads that pass between an op's own dispatches, which agree on their layout. Most are floats.
@group(0) @binding($binding) var<storage, read_write> ${x}_words: array<vec4<u32>>;

fn ${x}_load(i: u32) -> vec4<f32> { return bitcast<vec4<f32>>(${x}_words[i]); }
fn ${x}_store(i: u32, quad: vec4<f32>) { ${x}_words[i] = bitcast<vec4<u32>>(quad); }
