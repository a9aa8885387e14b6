"""The program of a padded batch, whose workgroups find their tasks by arithmetic.

Work that one dispatch can't take is cut into pieces of rows, and a piece's keys into dispatches
that each resume the one before.
"""

from functools import lru_cache

from ....backend_api.plan import key_splits
from ..dispatch.pieces import Budget, Limits, Piece, Sizes, pieces
from .builder import Pass, ProgramBuilder, Tasks, by_queries
from .problem import MOST_SPLITS, WHOLE_AXES, Problem, Tiling, operands_of, tilings


def _rows(sizes: Sizes) -> int:
    return sizes["b"] * sizes["h"] * sizes["g"] * sizes["i"]


def _tiles(tiling: Tiling, sizes: Sizes) -> int:
    return sizes["b"] * sizes["h"] * tiling.tiles(sizes["g"], sizes["i"])


def _work(tiling: Tiling, sizes: Sizes) -> int:
    keys = min(sizes["j"], tiling.most_keys) if tiling.is_invariant else sizes["j"]
    return _tiles(tiling, sizes) * keys * tiling.work_per_key


def _splits(limits: Limits, tiling: Tiling, sizes: Sizes) -> int:
    if tiling.is_invariant:
        return 1
    most = min(MOST_SPLITS, tiling.room // (_rows(sizes) * tiling.partial_quads))
    return key_splits(sizes["j"], _tiles(tiling, sizes), limits.workgroups, tiling.least_keys, most)


def _budgets(limits: Limits, tiling: Tiling) -> list[Budget]:
    def has_room(sizes: Sizes) -> bool:
        packed_quads = _tiles(tiling, sizes) * tiling.packed_quads
        return max(packed_quads, _rows(sizes) * tiling.partial_quads) <= tiling.room

    def is_light(sizes: Sizes) -> bool:
        return _work(tiling, sizes) <= limits.work

    if tiling.is_invariant:
        return [("bhig", has_room), ("bhig", is_light)]
    return [
        ("bhig", has_room),
        ("j", lambda sizes: is_light(sizes) or sizes["j"] <= tiling.most_keys),
        ("bhig", is_light),
        ("j", lambda sizes: sizes["j"] <= _splits(limits, tiling, sizes) * tiling.most_keys),
    ]


def _add_rows(
    builder: ProgramBuilder, problem: Problem, tiling: Tiling, parts: list[Piece]
) -> None:
    first = parts[0]
    sequences, heads, rows = first.sizes["b"], first.sizes["h"], first.count("gi")
    splits = _splits(problem.limits, tiling, first.sizes)
    tasks = Tasks((sequences, heads, splits, tiling.tiles(*first.of("gi"))))
    builder.start(tiling, first, tasks, partials=_rows(first.sizes) * splits)
    for part in parts:
        keys = range(part.starts["j"], part.starts["j"] + part.sizes["j"])
        has_runs = problem.is_invariant and not problem.has_one_run
        each = tiling.most_keys if has_runs else max(len(keys), 1)
        for start in range(0, max(len(keys), 1), each):
            run, resumes = keys[start : start + each], part is not first or start > 0
            builder.attend(tiling, part, tasks, run, _work(tiling, part.sizes), resumes)
    builder.finish(tiling, first, Tasks((sequences, heads, splits, rows)), rows_at_once=1)


@lru_cache(maxsize=1024)
def pass_of(problem: Problem) -> Pass:
    builder, limits = ProgramBuilder(problem), problem.limits
    for tiling in tilings(problem):
        operands = operands_of(problem, tiling.values)
        for parts in by_queries(
            problem, pieces(limits, operands, WHOLE_AXES, _budgets(limits, tiling))
        ):
            _add_rows(builder, problem, tiling, parts)
    return builder.built()
