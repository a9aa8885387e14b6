"""What a type checker must accept and refuse. `make lint` fails if an `ignore` is not needed."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import anyattn
from anyattn.backend_api.calls import AttentionCall, LinearCall


def results_have_the_backends_array_type(x: NDArray[np.float32]) -> None:
    be = anyattn.get_backend("cpu")
    cache = be.create_cache(1, 1, 8, 8)
    assert_type(be.attention(x, x, x, causal=True), NDArray[Any])
    assert_type(be.attention(x, x, x, return_lse=True), tuple[NDArray[Any], NDArray[Any]])
    assert_type(be.cache_attention(x, cache, window=(3, 0)), NDArray[Any])
    assert_type(be.cache_attention(x, cache, return_lse=True), tuple[NDArray[Any], NDArray[Any]])


def wrong_options_are_errors(be: anyattn.Backend[bytes], x: bytes) -> None:
    be.attention(x, x, x, casual=True)  # type: ignore[call-overload]
    be.attention(x, x, x, mask=[True])  # type: ignore[call-overload]
    be.flash_attention(x, x, x, windows=(3, 0))  # type: ignore[call-arg]
    be.sliding_window_attention(x, x, x, 4, window=(3, 0))  # type: ignore[call-arg]
    be.attention_vjp(x, x, x, x, x, x, return_lse=True)  # type: ignore[call-arg]


def a_kernel_takes_its_ops_record() -> None:
    def attend(call: AttentionCall) -> Any:
        return call.q, None

    def multiply(call: LinearCall) -> Any:
        return call.x

    anyattn.Kernel(name="mine", op="attention", run=attend)
    anyattn.Kernel(name="mine", op="attention", run=multiply)  # type: ignore[call-overload]
    anyattn.Kernel(name="mine", op="atention", run=attend)  # type: ignore[call-overload]
