"""The seven functions against FlashAttention's documented meaning, written out in float64."""

import inspect
import itertools

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn import flash_attn as fa
from anyattn.runtime import registry

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
SCORE_OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.3},
    {"window_size": (3, -1), "softcap": 2.0},
    {"window_size": (-1, 2), "alibi_slopes": SLOPES},
    {"window_size": (torch.tensor(4), torch.tensor(5)), "causal": True, "softcap": 0.0},
]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def one_sequence(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    """`[L, H, D]` in; the output and the lse `[H, L]` out."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("lhd,shd->hls", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right)
    weights = scores.exp() * ~hidden
    sums = weights.sum(2, keepdim=True)
    out = torch.einsum("hls,shd->lhd", weights / sums.clamp(min=1e-30), v)
    return out.float(), sums[..., 0].detach().log().float()


def assert_same_gradients(out, expected, inputs):
    d_out = normal(*out.shape, seed=9)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(x, inputs, d_out) for x in (out, expected)))


@pytest.mark.parametrize("options", SCORE_OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(9, 14), (14, 9)])
def test_a_batch(queries, keys, options):
    q, kv = normal(2, queries, 4, 16).requires_grad_(), normal(2, keys, 2, 2, 16).requires_grad_()
    outs, lses = zip(
        *(one_sequence(q[b], *kv[b].unbind(1), **options) for b in (0, 1)), strict=True
    )
    out, lse, probs = fa.flash_attn_func(q, *kv.unbind(2), return_attn_probs=True, **options)
    assert out.is_contiguous() and probs is None
    assert_close(lse, torch.stack(lses))
    assert_close(fa.flash_attn_kvpacked_func(q, kv, **options), out)
    assert_same_gradients(out, torch.stack(outs), (q, kv))


@pytest.mark.parametrize("options", SCORE_OPTIONS)
def test_sequences_end_to_end(options):
    q, kv = normal(20, 4, 16).requires_grad_(), normal(31, 2, 2, 16).requires_grad_()
    bounds = int32([0, 7, 7, 19, 20]), int32([0, 12, 15, 20, 31])
    spans = zip(*(itertools.pairwise(x.tolist()) for x in bounds), strict=True)
    parts = (one_sequence(q[a:b], *kv[c:d].unbind(1), **options) for (a, b), (c, d) in spans)
    outs, lses = zip(*parts, strict=True)
    layout = *bounds, bounds[0].diff().max(), 12
    out, lse, _ = fa.flash_attn_varlen_kvpacked_func(
        q, kv, *layout, return_attn_probs=True, **options
    )
    assert out.is_contiguous()
    assert_close(lse, torch.cat(lses, 1))
    assert_same_gradients(out, torch.cat(outs), (q, kv))


def test_all_three_stacked_with_options_by_position():
    qkv, options = normal(2, 8, 3, 4, 16).requires_grad_(), (0.3, True, (3, 0), 2.0, SLOPES)
    expected = torch.stack([one_sequence(*row.unbind(1), *options)[0] for row in qkv])
    flat = fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), int32([0, 8, 16]), 8, 0, *options)
    assert_close(flat.view(expected.shape), expected)
    assert_same_gradients(fa.flash_attn_qkvpacked_func(qkv, 0.0, *options), expected, qkv)


def test_sequences_over_pages():
    q, pages, table = normal(5, 4, 16), normal(2, 6, 4, 2, 16), int32([[4, 1, 5], [0, -1, -1]])
    layout = int32([0, 3, 5]), int32([0, 10, 13]), 3, 10
    out = fa.flash_attn_varlen_func(q, *pages, *layout, causal=True, block_table=table)
    first = one_sequence(q[:3], *pages[:, [4, 1, 5]].flatten(1, 2)[:, :10], causal=True)
    second = one_sequence(q[3:], *pages[:, 0, :3], causal=True)
    assert_close(out, torch.cat([first[0], second[0]]))


def test_dropout_follows_torchs_generator():
    q, k, v = (
        normal(1, 200, 2, 8),
        normal(1, 50, 2, 8),
        torch.eye(50)[None, :, None].repeat(1, 1, 2, 1),
    )
    weights, (first, second, again) = fa.flash_attn_func(q, k, v), (1, 2, 1)
    dropped = []
    for seed in (first, second, again):
        torch.manual_seed(seed)
        dropped.append(fa.flash_attn_func(q, k, v, 0.25))
    assert torch.equal(dropped[0], dropped[2]) and not torch.equal(dropped[0], dropped[1])
    assert_close(dropped[0], weights * (dropped[0] != 0) / 0.75)
    assert (dropped[0] == 0).float().mean() == pytest.approx(0.25, abs=0.015)


def test_autocast_leaves_the_dtype_alone():
    q = normal(1, 4, 2, 8).half()
    with torch.autocast("cpu", torch.bfloat16):
        assert fa.flash_attn_func(q, q, q).dtype == torch.float16


def turned(x, positions, angles, interleaved):
    """By complex products, on `[L, H, D]` with the first 8 entries rotated."""
    order = torch.arange(8) if interleaved else torch.arange(8).view(2, 4).T.flatten()
    pairs = torch.view_as_complex(x[..., order].unflatten(-1, (4, 2)).contiguous())
    x = x.clone()
    x[..., order] = torch.view_as_real(pairs * (1j * angles[positions, None]).exp()).flatten(-2)
    return x


@pytest.mark.parametrize("options", SCORE_OPTIONS)
@pytest.mark.parametrize("interleaved", [None, False, True])
@pytest.mark.parametrize("layout", ["rows", "cache_batch_idx", "cache_leftpad", "block_table"])
def test_a_step_over_a_cache(layout, interleaved, options):
    q, new, held = normal(2, 3, 4, 16), normal(2, 2, 3, 2, 16), [9, 4]
    rows = [0, 1] if layout == "rows" else [2, 0]
    starts = [5, 0] if layout == "cache_leftpad" else [0, 0]
    caches = torch.full((2, 3, 12, 2, 16), torch.nan)
    for row, start, stop in zip(rows, starts, held, strict=True):
        caches[:, row, start:stop] = normal(2, stop - start, 2, 16)
    angles, expected, results = normal(12, 4), caches.clone(), []
    for b, (row, start, stop) in enumerate(zip(rows, starts, held, strict=True)):
        own, k, positions = q[b], new[0, b], torch.arange(stop, stop + 3)
        if interleaved is not None:
            k = turned(k, positions, angles, interleaved)
            own = turned(own, positions if options else positions[:1], angles, interleaved)
        expected[:, row, stop : stop + 3] = torch.stack([k, new[1, b]])
        results.append(one_sequence(own, *expected[:, row, start : stop + 3], **options))

    given, stored = {"cache_seqlens": int32(held), "return_softmax_lse": True}, caches
    if interleaved is not None:
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        given["rotary_interleaved"] = interleaved
    if layout == "block_table":
        stored, given["block_table"] = caches.view(2, 9, 4, 2, 16), int32([[6, 7, 8], [0, 1, -1]])
    elif layout != "rows":
        given["cache_batch_idx"] = int32(rows)
    if layout == "cache_leftpad":
        given["cache_leftpad"] = int32(starts)
    out, lse = fa.flash_attn_with_kvcache(q, *stored, *new, **given, **options)
    assert_close((out, lse), tuple(map(torch.stack, zip(*results, strict=True))))
    assert_close(caches, expected, equal_nan=True)


@pytest.mark.parametrize(("held", "count"), [(None, 12), (7, 7), (torch.tensor(7), 7)])
@pytest.mark.parametrize("leftpad", [None, int32([0, 0])])
def test_a_cache_that_is_only_read(held, count, leftpad):
    q, caches = normal(2, 1, 4, 16).requires_grad_(), normal(2, 2, 12, 2, 16)
    slopes = torch.stack([SLOPES, 2 * SLOPES])
    out = fa.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=held, cache_leftpad=leftpad, alibi_slopes=slopes
    )
    parts = [one_sequence(q[b], *caches[:, b, :count], alibi_slopes=slopes[b])[0] for b in (0, 1)]
    assert_close(out, torch.stack(parts))


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"cache_seqlens": int32([11, 0])}, "plus the new tokens holds 13"),
        ({"cache_seqlens": int32([-1, 0])}, "cache_seqlens holds -1"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": torch.tensor([1.0, 2.0])}, "int32 or int64"),
        ({"cache_batch_idx": int32([0, 2])}, "cache_batch_idx holds 2"),
        ({"cache_leftpad": int32([4, 0])}, "minus cache_leftpad holds -1"),
        ({"block_table": int32([[0], [-1]])}, "block_table holds -1"),
        ({"block_table": int32([[0], [1]]), "cache_leftpad": int32([0, 0])}, "can't be used with"),
        ({"v": None}, "v is None"),
        ({"v": normal(2, 2, 2, 16).half()}, "its cache is torch.float32"),
        ({"rotary_cos": normal(4, 4), "rotary_sin": normal(4, 4)}, "rotary_cos holds 4"),
        ({"rotary_cos": normal(9, 4)}, "rotary_sin is None"),
        ({"q": normal(2, 2, 3, 16)}, "heads"),
        ({"softcap": -1.0}, "softcap"),
        ({"window_size": 4}, r"\(left, right\)"),
    ],
)
def test_a_refused_step_leaves_the_cache(wrong, words):
    caches, (k, v) = normal(2, 2, 12, 2, 16), normal(2, 2, 2, 2, 16)
    before = caches.clone()
    given = {"q": normal(2, 2, 4, 16), "k": k, "v": v, "cache_seqlens": 3} | wrong
    with pytest.raises(anyattn.AnyAttnError, match=words):
        fa.flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **given)
    assert torch.equal(caches, before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_decoding_compiles_whole_and_takes_a_cache_made_in_inference_mode(backend):
    tables, kv = (normal(12, 4).cos(), normal(12, 4).sin()), normal(2, 12, 2, 2, 16)

    def decode(q, new, kv, held, count):
        options = {"causal": True, "window_size": (4, 0), "softcap": 3.0, "alibi_slopes": SLOPES}
        caches = kv[:, :, 0], kv[:, :, 1]
        out = fa.flash_attn_with_kvcache(q, *caches, *new, *tables, held, **options)
        return out, fa.flash_attn_with_kvcache(
            out, *caches, cache_seqlens=count, return_softmax_lse=True
        )

    torch.compiler.reset()
    run = torch.compile(decode, backend=backend, fullgraph=True) if backend else decode
    # aot_eager writes a changed input back with torch's own `copy_`, which refuses such a cache.
    with torch.inference_mode(backend != "aot_eager"):
        own = kv.clone()
    for count in (6, 7, 8):
        q, new = normal(2, 1, 4, 16, seed=count), normal(2, 2, 1, 2, 16, seed=count)
        held = int32([count - 1, count - 4])
        found = run(q, new, own, held, count)
        assert_close((found, own), (decode(q, new, kv, held, count), kv))
        assert not found[0].is_inference()
    with pytest.raises(anyattn.OutOfRangeError, match="plus the new tokens holds 13"):
        run(q, new, own, int32([12, 0]), count)


def test_packed_sequences_compile_whole():
    qkv, bounds = normal(9, 3, 2, 8).requires_grad_(), int32([0, 4, 9])
    attend = fa.flash_attn_varlen_qkvpacked_func
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    outs = (f(qkv, bounds, 5, causal=True, window_size=(2, 0)) for f in (compiled, attend))
    assert_same_gradients(*outs, qkv)


def test_deterministic_keeps_the_backward_pass_from_torchs_flash_kernel(monkeypatch, cpu):
    """The two kernels stand for those of the `cuda` backend, which have these names."""
    ran = []

    def kernel(name):
        def run(call):
            ran.append(name)
            return call.forward.q.copy(), call.forward.k.copy(), call.forward.v.copy(), None, None

        return anyattn.Kernel(name=name, op="attention_vjp", run=run, features=["return_lse"])

    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_instances", {})
    anyattn.register_backend("cpu", lambda: cpu.with_kernels(kernel("flash"), kernel("triton")))
    qkv = normal(1, 4, 3, 2, 8).requires_grad_()
    compiled = torch.compile(fa.flash_attn_qkvpacked_func, backend="aot_eager", fullgraph=True)
    for deterministic in (False, True):
        fa.flash_attn_qkvpacked_func(qkv, deterministic=deterministic).sum().backward()
    compiled(qkv, deterministic=True).sum().backward()
    assert ran == ["flash", "triton", "triton"]


def test_the_interface_module_and_the_version_are_there():
    from anyattn.flash_attn import flash_attn_interface

    assert all(getattr(flash_attn_interface, name) is getattr(fa, name) for name in fa.__all__)
    assert fa.__version__.startswith("2.8.")


def test_a_wrong_layout_is_named():
    with pytest.raises(anyattn.ArgumentError, match=r"qkv has shape .* \[B, L, 3, H, D\]"):
        fa.flash_attn_qkvpacked_func(normal(1, 4, 2, 2, 8))


def test_the_six_share_their_options():
    """transformers reads the signatures to learn which options it may pass."""
    tail = list(inspect.signature(fa.flash_attn_func).parameters.values())[3:]
    for name in set(fa.__all__) - {"flash_attn_with_kvcache"}:
        parameters = dict(inspect.signature(getattr(fa, name)).parameters)
        parameters.pop("block_table", None)
        assert list(parameters.values())[-len(tail) :] == tail
