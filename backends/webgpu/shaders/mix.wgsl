// The generator of attention's dropout, which docs/masks.md specifies.

fn mixed(word: u32) -> u32 {
    var x = word;
    x = (x ^ (x >> 16u)) * 0x85ebca6bu;
    x = (x ^ (x >> 13u)) * 0xc2b2ae35u;
    return x ^ (x >> 16u);
}

fn stays(row_word: u32, key_word: u32, threshold: u32) -> bool {
    return (mixed(row_word + key_word) >> 8u) >= threshold;
}
