"""Each method takes the arguments that its protocol names."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...backend_api import ActivationOps, AttentionOps, Backend, KVCacheOps, ModuleOps, TensorOps
from ...backend_api.dtypes import REQUIRED
from ..case import Case, require
from ..inputs import Session

_LATER_ARGUMENTS = {
    *("cu_seqlens_q", "cu_seqlens_k", "block_table"),
    *("num_layers", "codec", "max_bytes", "layer", "metadata", "pool_of"),
}
"""A backend of the first release lacks these."""


def _plain(function: Any, skip: int = 0) -> inspect.Signature:
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def _matches(protocol: type, s: Session) -> None:
    for name, method in vars(protocol).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            require(hasattr(s.be, name), f"{name} is missing")
            own, wanted = _plain(getattr(s.be, name)), _plain(method, skip=1)
            lacked = _LATER_ARGUMENTS - set(own.parameters)
            kept = [x for x in wanted.parameters.values() if x.name not in lacked]
            wanted = inspect.Signature(kept)
            require(own == wanted, f"{name} takes {own}, but must take {wanted}")


def _has_required_dtypes(s: Session) -> None:
    require(set(s.be.dtypes) >= REQUIRED, f"dtypes must include {sorted(REQUIRED)}")


def cases() -> Iterator[Case]:
    case = partial(Case, stage="signatures", dtypes=("float32",), asserts=True)
    for protocol in (Backend, TensorOps, ModuleOps, ActivationOps, AttentionOps, KVCacheOps):
        yield case(protocol.__name__, "methods", partial(_matches, protocol))
    yield case(
        "Backend", "dtypes", _has_required_dtypes, rule=f"Every backend has {sorted(REQUIRED)}."
    )
