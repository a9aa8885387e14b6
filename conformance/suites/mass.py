"""`attention_mass`, on plain calls and at real models' sizes."""

from collections.abc import Iterator

from ..case import Case, call
from .attention import DECODE, PREFILL, Sizes
from .model_sizes import HEADS, KERNEL_DTYPES

_RULE = "The mass is attention_weights, summed over the queries and a KV head's query heads."


def _cases() -> Iterator[Case]:
    for label, sizes in (
        ("prefill", PREFILL),
        ("decode", DECODE),
        ("no-keys", Sizes(3, 0)),
        ("no-queries", Sizes(0, 5)),
    ):
        yield call("attention_mass", label, *sizes.inputs()[:2])
    # SnapKV scores a prompt by its last 32 queries.
    for index, (head, group) in enumerate(zip(HEADS, (3, 1, 7, 4, 2, 8), strict=True)):
        inputs = Sizes(32, 471, 2 * group, 2, *head, batch=1).inputs("swapped")[:2]
        case = call("attention_mass", f"head-{head[0]}-group-{group}", *inputs, causal=True)
        yield case.but(dtypes=(KERNEL_DTYPES[index % 3],))
    long = Sizes(900, 2500, 4, 1, 64, 64, batch=1).inputs()[:2]
    yield call("attention_mass", "long", *long, causal=True).but(tier="full", dtypes=("float32",))


def cases() -> Iterator[Case]:
    return (case.but(rule=_RULE) for case in _cases())
