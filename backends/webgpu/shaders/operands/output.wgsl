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
