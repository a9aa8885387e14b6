// y = function(a, b, c), over up to four axes with any strides.
//
// A thread computes PER_THREAD neighbouring elements. Where that is above 1, y is packed and they
// make one whole word of it.

#param shape: vec4<u32>
#param count: u32
#param parameter: f32
#input a
#if BINARY
#input b
#end
#if TERNARY
#input b
#input c
#end
#output y

#if ON_FLOATS
#include activations
#include turns
#else
#include operators
#end

fn index_of(n: u32) -> vec4<u32> {
    #if FLAT
    return vec4(0u, 0u, 0u, n);
    #else
    return unravel(n, p.shape);
    #end
}

fn result(index: vec4<u32>) -> u32 {
    let a = a_wide(a_at(index, 0u));
    #if ON_FLOATS
    return bitcast<u32>($function(bitcast<f32>(a)));
    #end
    #if UNARY
    return $function(a);
    #end
    #if BINARY
    return $function(a, b_wide(b_at(index, 0u)));
    #end
    #if TERNARY
    return $function(a, b_wide(b_at(index, 0u)), c_wide(c_at(index, 0u)));
    #end
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let n = group_at(thread.place, thread.grid) * THREADS + thread.local.x;
    if (n * PER_THREAD >= p.count) { return; }
    #if WHOLE_WORDS
    var word = 0u;
    #unroll i < PER_THREAD {
        let index = index_of(min(n * PER_THREAD + i, p.count - 1u));
        word |= y_narrow(result(index)) << (i * 32u / PER_THREAD);
    }
    y_put_word(p.y_offset / PER_THREAD + n, word);
    #else
    let index = index_of(n);
    y_put(y_at(index, 0u), result(index));
    #end
}
