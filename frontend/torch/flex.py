"""FlexAttention's interface, on our kernels."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from ..backend_api import ArgumentError
from .arguments import checked_tensor
from .functional import attention

_PAIRS_AT_ONCE = 2**22


def _listed_blocks(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """bool `[B, H, query blocks, columns]`. A list may be unsorted, with junk past its count."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    is_used = is_used & (indices >= 0) & (indices < columns)
    blocks = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    blocks = blocks.scatter(-1, torch.where(is_used, indices, columns).long(), True)[..., :columns]
    return blocks[(None,) * (4 - blocks.ndim)]


def _mask_options(mask: Any, queries: int, keys: int) -> dict[str, Any]:
    if tuple(mask.seq_lengths) != (queries, keys):
        its_queries, its_keys = mask.seq_lengths
        raise ArgumentError(
            f"block_mask was made for {its_queries} queries and {its_keys} keys, "
            f"but the call has {queries} and {keys}"
        )
    (height, width), mask_mod = mask.BLOCK_SIZE, mask.mask_mod
    rows, columns = -(-queries // height), -(-keys // width)
    blocks = _listed_blocks(mask.kv_num_blocks, mask.kv_indices, columns)[:, :, :rows]
    options: dict[str, Any] = {"block_mask": blocks, "block_size": (height, width)}
    if mask.full_kv_num_blocks is None:
        return options if mask_mod is flex.noop_mask else options | {"mask_mod": mask_mod}
    full = _listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices, columns)[:, :, :rows]

    def shows(b: Any, h: Any, i: Any, j: Any) -> Any:
        line = b if full.shape[0] > 1 else 0, h if full.shape[1] > 1 else 0
        return full[(*line, i // height, j // width)] | mask_mod(b, h, i, j)

    options["block_mask"] = blocks | full
    return options if mask_mod is flex.noop_mask else options | {"mask_mod": shows}


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """torch's `flex_attention` as it behaves when compiled, with gradients on every device.

    `block_mask` is torch's own `BlockMask`, whose lists count as well as its `mask_mod`. Tensors
    that a mod closes over get gradients. `kernel_options` is ignored.

    Raises:
        ArgumentError: the shapes disagree, or both `return_lse` and `return_aux` are given.
        ArgumentTypeError: a mod uses an op that can't be traced.
        OutOfRangeError: a mod uses an index that is out of range. On a GPU the row is NaN instead.
    """
    for name, x in ("query", query), ("key", key), ("value", value):
        if checked_tensor(name, x, False).ndim != 4:
            raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it must have 4 axes")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ArgumentError(
            f"query has {query.shape[1]} heads and key {key.shape[1]}; set enable_gqa=True"
        )
    if return_lse and return_aux is not None:
        raise ArgumentError("return_lse and return_aux are both given; leave one out")
    if key.shape[0] == value.shape[0] == 1:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    wants_max = return_aux is not None and return_aux.max_scores
    options = {} if block_mask is None else _mask_options(block_mask, query.shape[2], key.shape[2])
    if score_mod is not None or wants_max:
        options |= {"score_mod": score_mod, "return_max": wants_max}
    found = attention(query, key, value, scale=scale, q_offset=0, return_lse=wants_lse, **options)
    if return_aux is None:
        return found
    out, *rest = found if wants_lse or wants_max else (found,)
    return out, flex.AuxOutput(rest[0] if wants_lse else None, rest[-1] if wants_max else None)


def _shown_counts(
    mask_mod: Any, first: tuple[int, ...], sizes: Any, block: Any, device: Any
) -> Any:
    """How many pairs each block shows, in one head's rectangle from the indices `first` on."""

    def moved(*indices: Tensor) -> Any:
        return mask_mod(*(index + start for index, start in zip(indices, first, strict=True)))

    mask = flex.create_mask(lambda b, h, i, j: moved(b, h, i, j), 1, 1, *sizes, device)[0, 0]
    if mask.dtype != torch.bool:
        raise ArgumentError(f"mask_mod gives {mask.dtype}; end it with a comparison")
    mask = torch.nn.functional.pad(mask, (0, -sizes[1] % block[1], 0, -sizes[0] % block[0]))
    return mask.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).sum((1, 3))


def _as_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32), order.int()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
) -> Any:
    """What torch's `create_block_mask` gives, without ever holding the whole mask.

    It runs `mask_mod` on about four million pairs at a time. `_compile` is ignored.
    """
    device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    block = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else tuple(BLOCK_SIZE)
    rows, columns, pairs = -(-Q_LEN // block[0]), -(-KV_LEN // block[1]), block[0] * block[1]
    counts = torch.zeros((B or 1, H or 1, rows, columns), dtype=torch.int64, device=device)
    across = max(1, min(columns, _PAIRS_AT_ONCE // pairs))
    down = max(1, _PAIRS_AT_ONCE // (across * pairs))
    starts = range(B or 1), range(H or 1), range(0, rows, down), range(0, columns, across)
    for b, h, row, column in product(*starts):
        i, j = row * block[0], column * block[1]
        sizes = min(down * block[0], Q_LEN - i), min(across * block[1], KV_LEN - j)
        found = _shown_counts(mask_mod, (b, h, i, j), sizes, block, device)
        counts[b, h, row : row + down, column : column + across] = found
    is_full = (counts == pairs) & separate_full_blocks
    return flex.BlockMask.from_kv_blocks(
        *_as_lists((counts > 0) & ~is_full),
        *(_as_lists(is_full) if separate_full_blocks else (None, None)),
        BLOCK_SIZE=block,
        mask_mod=mask_mod,
        seq_lengths=(Q_LEN, KV_LEN),
    )
