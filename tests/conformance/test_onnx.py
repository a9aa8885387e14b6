"""An outside check: the Attention cases that the onnx package generates."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from anyattn.conformance.oracle import Oracle

COUNT = 93


@pytest.fixture(scope="module")
def onnx_cases():
    with warnings.catch_warnings(action="ignore"):
        everything = collect_testcases()  # It can be called only once, and a filter loses cases.
    found = [c for c in everything if [n.op_type for n in c.model.graph.node] == ["Attention"]]
    assert len(found) == COUNT
    return found


def attend(be, case):
    """ONNX's Attention, in our terms."""
    (node,), ((inputs, _),) = case.model.graph.node, case.data_sets
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    given = iter(inputs)
    q, k, v, mask, past_k, past_v, lengths = [
        next(given) if name else None for name in [*node.input, "", "", "", ""][:7]
    ]
    token_major = q.ndim == 3
    if token_major:
        q = be.split_heads(q, attributes["q_num_heads"])
        k, v = (be.split_heads(x, attributes["kv_num_heads"]).astype(x.dtype) for x in (k, v))
        q = q.astype(k.dtype)
    offset = 0 if lengths is None else lengths - q.shape[2]
    if past_k is not None:
        offset, k, v = past_k.shape[2], be.concat([past_k, k], 2), be.concat([past_v, v], 2)
    if mask is not None:
        hidden = np.full(
            (*mask.shape[:-1], k.shape[2] - mask.shape[-1]), 0 if mask.dtype == bool else -np.inf
        )
        mask = np.concatenate([mask, hidden.astype(mask.dtype)], -1)
    sides = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    out = be.attention(
        q,
        k,
        v,
        scale=attributes.get("scale"),
        causal=bool(attributes.get("is_causal")),
        window=[None if side < 0 else side for side in sides],
        mask=mask,
        softcap=attributes.get("softcap") or None,
        q_offset=offset,
        kv_lengths=lengths,
    )
    return be.merge_heads(out) if token_major else out


@pytest.mark.parametrize("index", range(COUNT))
@pytest.mark.parametrize("path", ["oracle", "simd", "blas", "fallback"])
def test_main_output_matches(onnx_cases, cpu, path, index):
    case = onnx_cases[index]
    expected = case.data_sets[0][1][0]
    out = attend(Oracle() if path == "oracle" else cpu.using(path), case)
    if path == "oracle":  # It alone doesn't round its result.
        out = out.astype(expected.dtype)
    assert out.dtype == expected.dtype
    # onnx computes its answers in the inputs' precision. bfloat16 numbers are up to 2**-7 apart, so
    # its rtol of 0.001 would reject the exact answer; there two such steps are allowed.
    rtol = 2**-6 if expected.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(
        out.astype(float), expected.astype(float), rtol=rtol, atol=case.atol, err_msg=case.name
    )
