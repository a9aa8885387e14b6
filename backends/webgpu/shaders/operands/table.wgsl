// Integers from the host.
@group(0) @binding($binding) var<storage, read> $x: array<i32>;
