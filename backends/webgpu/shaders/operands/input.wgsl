// An input whose dtype is fixed when the shader is compiled.
@group(0) @binding($binding) var<storage, read> ${x}_words: array<u32>;

fn ${x}_wide(i: u32) -> u32 { return widen_$dtype(${x}_words[i / $per_word], i); }
fn ${x}_load(i: u32) -> f32 { return bitcast<f32>(${x}_wide(i)); }
