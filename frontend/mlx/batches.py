"""Joins requests into one batch. Those that are in the batch's pool already aren't copied."""

from functools import partial
from typing import Any

from ..backend_api import ArgumentError
from .pages import Pages, Pair, form_of

Source = Pages | dict[int, Pair]
"""Some rows of ours, or one row of mlx-lm's as K and V by layer, which has none if it is empty."""


def joined(like: Pages, sources: list[Source]) -> Pages:
    ours = [x for x in sources if isinstance(x, Pages)]
    for pages in ours:
        pages.end_call()
        if pages.codec != like.codec:
            raise ArgumentError(
                f"one request has codec {like.codec!r} and another {pages.codec!r}; "
                "the caches of a batch must agree"
            )
    be, batch = like.be, Pages(like.be, like.codec)
    forms = [x.form if isinstance(x, Pages) else x and form_of(x) for x in sources]
    if not (form := next(filter(None, forms), None)):
        batch.lengths = [0] * sum(_rows_of(x) for x in sources)
        return batch
    if any(other and other != form for other in forms):
        raise ArgumentError("the requests' caches differ in their layers; they need the same model")
    root: Any = next((x.root for x in ours if x.form), None) or like.root_for(form, like.codec)
    rows = []
    for source, has_tokens in zip(sources, forms, strict=True):
        for row in range(_rows_of(source)):
            if not has_tokens:
                rows.append(be.clone_cache(root))
            elif isinstance(source, dict):
                rows.append(batch.copied_into(root, form, source.__getitem__))
            elif source.root is root:
                rows.append(be.clone_cache(source.rows[row]))
            else:
                rows.append(batch.copied_into(root, form, partial(source.read_row, row)))
    batch.hold(form, root, rows)
    return batch


def _rows_of(source: Source) -> int:
    return max(len(source.lengths), 1) if isinstance(source, Pages) else 1
