// An array of int32 on the device. It may be absent, and must then not be read.
@group(0) @binding($binding) var<storage, read> $x: array<i32>;
