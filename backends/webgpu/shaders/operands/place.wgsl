// Every operand has up to five axes: four strides, and a stride along the fifth.
#param ${x}_strides: vec4<u32>
#param ${x}_last_stride: u32
#param ${x}_offset: u32

fn ${x}_at(index: vec4<u32>, last: u32) -> u32 {
    let terms = index * p.${x}_strides;
    return p.${x}_offset + terms.x + terms.y + terms.z + terms.w + last * p.${x}_last_stride;
}
