"""Attention and its derivatives at real models' sizes, crossing those that kernels specialise on.

Kernels are built for each head size and dtype. They stack a group's heads as the rows of a tile,
pick a tile or a kernel by the count of those rows, and leave out the masks of whole tiles. So a
fault may need one head size, one group, one masking and one kind of length, all at once.
Few of the cases in `combinations.py` are as plain as a model's calls, which often have a path of
their own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..case import FLOAT_DTYPES, Case, call
from ..covering import Space, covering
from ..inputs import Normal, Session
from .attention import Sizes

HEADS = (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)
"""The sizes of a key and of a value."""
GROUPS = range(1, 9)
MASKINGS = "causal", "window", "full"
KERNEL_DTYPES = FLOAT_DTYPES[:3]

_RULE = "{} gives the float64 result, to within rounding, at every head size, group and length."


class Problem(NamedTuple):
    """The sizes and options of one case. KV heads are few, since emulators run every case too."""

    head: tuple[int, int]
    group: int
    lengths: tuple[int, int]  # of the queries and of the keys
    masking: str = "causal"
    dtype: str = "float32"
    lse: bool = False
    kv_heads: int = 1
    codec: str | None = None

    def __str__(self) -> str:
        heads = f"{self.group * self.kv_heads}-on-{self.kv_heads}"
        head = "-".join(map(str, dict.fromkeys(self.head)))
        parts = f"head-{head}", heads, "{}x{}".format(*self.lengths), self.masking, self.codec
        return "-".join(filter(None, parts)) + "-lse" * self.lse

    @property
    def sizes(self) -> Sizes:
        return Sizes(*self.lengths, self.group * self.kv_heads, self.kv_heads, *self.head, batch=1)

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"causal": self.masking != "full"}
        if self.masking == "window":
            options["window"] = self.lengths[1] * 3 // 5, 0
        return options


def crossed(factors: Mapping[str, Sequence[Any]], **fixed: Any) -> list[Problem]:
    """Problems among which every two values of the factors meet."""
    rows = covering(Space({"head": HEADS, "dtype": KERNEL_DTYPES, **factors}))
    return [Problem(**row, **fixed) for row in rows]


def tiered(
    problems: Sequence[Problem], tier: str, make: Callable[[Problem], Case]
) -> Iterator[Case]:
    """One case for each name, in the dtypes of the problems that have it.

    The full tier repeats the quick one's in float32, which may be the only dtype a backend has.
    """
    by_name: dict[str, list[Problem]] = {}
    for problem in problems:
        by_name.setdefault(str(problem), []).append(problem)
    for same in by_name.values():
        case = make(same[0])
        dtypes = tuple(dict.fromkeys(problem.dtype for problem in same))
        case = case.but(tier=tier, dtypes=dtypes, rule=_RULE.format(case.op))
        yield case
        if tier == "quick" and "float32" not in dtypes:
            yield case.but(label=f"{case.label}-in-float32", tier="full", dtypes=("float32",))


def _forward(kind: str, problem: Problem) -> Case:
    inputs = problem.sizes.inputs("swapped")  # As a model's projections leave them.
    options = {**problem.options, "return_lse": problem.lse}
    return call("attention", f"model-{kind}-{problem}", *inputs, **options)


def _vjp(problem: Problem, s: Session) -> Any:
    q, k, v = map(s, problem.sizes.inputs("swapped"))
    out, lse = s.be.attention(q, k, v, return_lse=True, **problem.options)
    return s.be.attention_vjp(q, k, v, out, lse, s(Normal(s.be.shape(out))), **problem.options)


def _jvp(problem: Problem, s: Session) -> Any:
    inputs = problem.sizes.inputs("swapped")
    tangents = (Normal(x.shape) for x in inputs)
    return s.be.attention_jvp(*map(s, (*inputs, *tangents)), **problem.options)


def _derivative(op: str, kind: str, problem: Problem) -> Case:
    program = _vjp if op == "attention_vjp" else _jvp
    return Case(op, f"model-{kind}-{problem}", partial(program, problem))


def _prefill() -> Iterator[Case]:
    both = {"masking": MASKINGS, "lse": (False, True)}
    lengths = crossed({"group": (1, 2), "lengths": [(128, 256), (141, 141), (33, 471)], **both})
    yield from tiered(lengths, "quick", partial(_forward, "lengths"))
    models = [
        *(Problem((128, 128), 4, (70, 70), dtype=x, kv_heads=2) for x in ("float32", "bfloat16")),
        Problem((64, 64), 2, (256, 256), dtype="float16"),
        Problem((128, 128), 2, (300, 300), dtype="bfloat16"),
        Problem((64, 64), 7, (19, 70), kv_heads=2),
    ]
    yield from tiered(models, "quick", partial(_forward, "prefill"))
    long = crossed({"group": GROUPS, "lengths": [(128, 384), (199, 199), (45, 901)], **both})
    yield from tiered(long, "full", partial(_forward, "long"))


def _decode() -> Iterator[Case]:
    factors: dict[str, Any] = {
        "group": (4, 5, 6),
        "lengths": [(1, 256), (1, 333), (2, 150)],
        "masking": MASKINGS[:2],
        "lse": (False, True),
    }
    yield from tiered(crossed(factors, kv_heads=2), "quick", partial(_forward, "decode"))
    split = [
        Problem((128, 128), 4, (1, 2100), dtype="bfloat16"),
        Problem((128, 128), 8, (1, 2048), "window", lse=True),
    ]
    yield from tiered(split, "quick", partial(_forward, "split"))


def _derivatives() -> Iterator[Case]:
    lengths = crossed({"group": (1, 2), "lengths": [(128, 128), (141, 200)], "masking": MASKINGS})
    models = [Problem((128, 128), 4, (40, 70), dtype="bfloat16", kv_heads=2)]
    long = crossed({"group": GROUPS[:4], "lengths": [(128, 384), (199, 199)], "masking": MASKINGS})
    for op in ("attention_vjp", "attention_jvp"):
        yield from tiered(models, "quick", partial(_derivative, op, "prefill"))
        yield from tiered(lengths, "quick", partial(_derivative, op, "lengths"))
        yield from tiered(long, "full", partial(_derivative, op, "long"))


def cases() -> Iterator[Case]:
    for group in (_prefill, _decode, _derivatives):
        yield from group()
