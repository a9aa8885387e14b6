"""Changes a generated call that a kernel declines into the nearest one that it takes.

Only declined levels are replaced. So if a kernel takes some of each factor's levels, all the
pairs of those levels still meet on it, as they did in the whole array.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from .covering import Row, Space

Takes = Callable[[Row], bool]


class Family(NamedTuple):
    """The generated calls of one op. Each factor's first level is its plainest."""

    space: Space
    run: Callable[[Row, Any], Any]
    """Makes a row's call in a session."""
    demands: Mapping[str, Sequence[Any]]
    """The levels that a kernel may insist on, such as half precision or many queries."""


def narrowed(family: Family, row: Row, takes: Takes) -> Row | None:
    """None if the kernel takes none of the family's plain calls."""
    base = next(filter(takes, _plain_rows(family)), None)
    if base is None:
        return None

    def fits(candidate: Row) -> bool:
        return not family.space.clashes(candidate) and takes(candidate)

    # A call that is taken may cost a compilation, and a declined one doesn't. One factor is
    # usually the cause, and this first loop finds it with one call that is taken.
    differing = [name for name in row if row[name] != base[name]]
    for name in differing:
        if fits(candidate := row | {name: base[name]}):
            return candidate
    for name in differing:
        if fits(candidate := base | {name: row[name]}):
            base = candidate
    return base


def _plain_rows(family: Family) -> Iterator[Row]:
    plainest = {name: levels[0] for name, levels in family.space.factors.items()}
    for levels in product(*family.demands.values()):
        yield plainest | dict(zip(family.demands, levels, strict=True))
