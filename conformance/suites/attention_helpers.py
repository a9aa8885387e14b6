"""The named forms of attention, and the ops around it."""

from collections.abc import Iterator
from dataclasses import replace
from math import inf, log, nan
from typing import Any

from ...backend_api.dtypes import working_dtype
from ..case import Case, call, ruled
from ..inputs import Given, Mask, Normal, Session
from .attention import Sizes, option_values


def _merge(label: str, *parts: Any) -> Case:
    """`parts` are out_a, lse_a, out_b and lse_b."""

    def program(s: Session) -> Any:
        lse_dtype = working_dtype(s.dtype)
        return s.be.merge_attention(
            *(s(replace(x, dtype=lse_dtype) if i % 2 else x) for i, x in enumerate(parts))
        )

    return Case("merge_attention", label, program)


@ruled(
    "The named forms of attention, and the ops around it, share its conventions and give the "
    "float64 result to within rounding."
)
def cases() -> Iterator[Case]:
    sizes = Sizes(9, 21)
    q, k, v = sizes.inputs()
    mask = Mask(sizes.scores)
    yield call(
        "flash_attention", "positional", q, k, v, mask, 0.3, True, softcap=2, return_lse=True
    )
    yield call("grouped_query_attention", "positional", q, k, v, mask, 0.3, True, 2, window=(9, 0))
    one_head = sizes._replace(kv_heads=1).inputs()
    yield call(
        "multi_query_attention", "positional", *one_head, mask, 0.3, True, kv_lengths=[21, 9]
    )
    yield call("sliding_window_attention", "positional", q, k, v, 5, 0.3, mask=mask)
    yield call("sliding_window_attention", "own-token-only", q, k, v, 1)

    everything = {name: x[0] for name, x in option_values(sizes).items() if name != "return_lse"}
    for name, value in everything.items():
        yield call("attention_weights", name, q, k, **{"causal": name == "q_offset", name: value})
    yield call("attention_weights", "everything", q, k, **everything)
    yield call("attention_weights", "empty-rows", q, k, q_lengths=[0, 9], kv_lengths=[21, 0])
    yield call("attention_weights", "no-keys", *Sizes(3, 0).inputs()[:2])

    scores = Normal((2, 9, 33), 3, layout="swapped")
    masks = {
        "none": None,
        "bool": Mask((9, 33)),
        "float": Normal((2, 1, 33), holes=0.3),
        "rows": Mask((9, 1), 0.5),
    }
    for label, each in masks.items():
        yield call("softmax_scaled_masked", f"mask-{label}", scores, -0.5, each)
    hidden_nan = Given([0, 0, nan]), 0, Given([0, 0, -inf])
    yield call("softmax_scaled_masked", "hidden-nan", *hidden_nan).gives([0.5, 0.5, 0])
    yield call("softmax_scaled_masked", "no-keys", Normal((3, 0)), 1)

    out, lse = Normal((2, 3, 9, 8)), Normal((2, 3, 9), 3)
    yield _merge("random", out, lse, out, lse)
    yield _merge(
        "some-empty", out, Normal((2, 3, 9), 200, holes=0.4), out, Normal((2, 3, 9), 200, holes=0.4)
    )
    nothing = Given([[0]]), Given([-inf])
    yield _merge("both-empty", *nothing, *nothing).gives(0, -inf)
    yield _merge("natural-log", Given([[1]]), Given([0]), Given([[3]]), Given([log(3)])).gives(
        2.5, log(4)
    )

    for layout in ("packed", "transposed"):
        yield call("split_heads", layout, Normal((2, 5, 12), layout=layout), 3)
        yield call("merge_heads", layout, Normal((2, 3, 5, 4), layout=layout))
        for tokens, past in ((5, 7), (1, 0), (0, 2)):
            shapes = (tokens, 36), (3, 4, past), (3, past, 4)
            inputs = (Normal(shape, layout=layout) for shape in shapes)
            yield call("attention_reshape", f"{tokens}-after-{past}-{layout}", *inputs)
