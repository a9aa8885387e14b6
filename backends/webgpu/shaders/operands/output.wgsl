#if NARROW
// Other threads may be writing the rest of an element's word, so `put` is atomic.
@group(0) @binding($binding) var<storage, read_write> ${x}_words: array<atomic<u32>>;

fn ${x}_put_word(n: u32, word: u32) { atomicStore(&${x}_words[n], word); }

fn ${x}_put(i: u32, wide: u32) {
    const BITS = 32u / $per_word;
    let shift = i % $per_word * BITS;
    let change = atomicLoad(&${x}_words[i / $per_word]) ^ (narrow_$dtype(wide) << shift);
    atomicXor(&${x}_words[i / $per_word], change & (((1u << BITS) - 1u) << shift));
}
#else
@group(0) @binding($binding) var<storage, read_write> ${x}_words: array<u32>;

fn ${x}_put_word(n: u32, word: u32) { ${x}_words[n] = word; }
fn ${x}_put(i: u32, wide: u32) { ${x}_words[i] = wide; }
#end

fn ${x}_narrow(wide: u32) -> u32 { return narrow_$dtype(wide); }
fn ${x}_store(i: u32, value: f32) { ${x}_put(i, bitcast<u32>(value)); }

// Stores the first `count` values, `stride` apart from element i on. Whole words are stored plainly.
fn ${x}_store_quad(i: u32, stride: u32, count: u32, values: vec4<f32>) {
    #if NARROW
    if (count >= 4u && stride == 1u && i % $per_word == 0u) {
        var words = vec2(0u);
        #unroll c < 4 {
            words[c / $per_word] |= ${x}_narrow(bitcast<u32>(values[c])) << (c % $per_word * 32u / $per_word);
        }
        ${x}_put_word(i / $per_word, words.x);
        if ($per_word == 2u) { ${x}_put_word(i / 2u + 1u, words.y); }
        return;
    }
    #end
    #unroll c < 4 {
        if (c < count) { ${x}_store(i + c * stride, values[c]); }
    }
}
