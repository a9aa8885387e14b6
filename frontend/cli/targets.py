"""What the TARGET of `anyattn conformance` means."""

import importlib
import os
import sys
from importlib.util import find_spec
from typing import Any

from ..backend_api import Backend
from ..runtime.registry import get_backend, register_backend, registered_names


def load_target(target: str) -> Backend[Any]:
    """A backend's name, maybe with a device, or `module:factory`."""
    first, _, second = target.partition(":")
    sys.path.append(os.getcwd())  # An installed command doesn't look in the working folder.
    if not second.isidentifier() or (first in registered_names() and not find_spec(first)):
        return get_backend(target)
    # Through the registry, a broken module or factory gets the same errors as a broken plug-in.
    register_backend(first, lambda: getattr(importlib.import_module(first), second)())
    return get_backend(first)
