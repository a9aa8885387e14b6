// Integers from the host. A shader has at most one table.
@group(0) @binding($binding) var<storage, read> $x: array<i32>;
