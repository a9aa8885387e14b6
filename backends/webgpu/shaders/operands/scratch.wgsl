// Float32 that passes between an op's own dispatches, which agree on its layout.
@group(0) @binding($binding) var<storage, read_write> $x: array<vec4<f32>>;
