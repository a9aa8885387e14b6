// A user's mods. attention/mods.py writes their functions, which call those below.
#integers mod_words  // as fallback/attention/mod_arrays.py lays it out

const MOD_LINES_AT = 0u;
const MOD_FLOATS_AT = 1u;
const MOD_INTEGERS_AT = 2u;

// b, h, i and j.
fn mod_pair(row: Row, key: u32) -> vec4<i32> {
    let line = u32(mod_words[MOD_LINES_AT]) + 3u * row.place.x;
    var position = i32(key);
    if (p.positions != 0u) { position = sequences[row.positions_at + key]; }
    return vec4(mod_words[line], i32(row.place.y), mod_words[line + 1u] + i32(row.place.z), mod_words[line + 2u] + position);
}

fn floor_divided(a: i32, b: i32) -> i32 {
    let whole = a / b;
    return whole - i32(whole * b != a && (a ^ b) < 0);
}

fn outside(index: i32, size: i32) -> bool { return index < -size || index >= size; }
fn offset_of(index: i32, size: i32) -> i32 { return select(select(index, index + size, index < 0), 0, outside(index, size)); }

// Near 0, where one less erfc would cancel, this is the Taylor series.
fn erf_of(x: f32) -> f32 {
    let square = x * x;
    let tail = -2.686617065e-2 + square * (5.223977625e-3 - square * 8.548327023e-4);
    let series = 1.128379167 + square * (-3.761263890e-1 + square * (1.128379167e-1 + square * tail));
    return select(1.0 - erfc_of(x), x * series, abs(x) < 0.5);
}

$MOD_FUNCTIONS
