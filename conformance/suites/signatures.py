"""Each method takes the arguments that its protocol names."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...backend_api import ActivationOps, AttentionOps, Backend, KVCacheOps, ModuleOps, TensorOps
from ...backend_api.dtypes import REQUIRED
from ...backend_api.protocols import OPS
from ..case import Case, require
from ..inputs import Session


def _plain(function: Any, skip: int = 0) -> inspect.Signature:
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def _matches(protocol: type, s: Session) -> None:
    for name, method in vars(protocol).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            require(hasattr(s.be, name), f"{name} is missing")
            own, wanted = _plain(getattr(s.be, name)), _plain(method, skip=1)
            require(own == wanted, f"{name} takes {own}, but must take {wanted}")


def _has_every_op(s: Session) -> None:
    missing = [op for op in OPS if not hasattr(s.be, op)]
    require(not missing, f"the backend has no {', '.join(missing)}")


def _has_required_dtypes(s: Session) -> None:
    require(set(s.be.dtypes) >= REQUIRED, f"dtypes must include {sorted(REQUIRED)}")


def cases() -> Iterator[Case]:
    case = partial(Case, stage="signatures", dtypes=("float32",), asserts=True)
    for protocol in (Backend, TensorOps, ModuleOps, ActivationOps, AttentionOps, KVCacheOps):
        yield case(protocol.__name__, "methods", partial(_matches, protocol))
    yield case("Backend", "ops", _has_every_op, rule="A backend has every op.")
    yield case(
        "Backend", "dtypes", _has_required_dtypes, rule=f"Every backend has {sorted(REQUIRED)}."
    )
