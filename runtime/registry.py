"""Finds backends by name and picks one at run time."""

import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from numpy.typing import NDArray

from ..backend_api import (
    AnyAttnError,
    ArgumentError,
    ArgumentTypeError,
    Backend,
    BackendUnavailableError,
)
from ..backend_api.checks import values

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Factory = Callable[..., Backend[Any]]

_BEST_FIRST = ("cuda", "metal", "webgpu", "cpu")
"""What selection may pick by itself. Any other backend must be asked for."""

_registered: dict[str, Factory] = {}
_instances: dict[tuple[str, str | None], Backend[Any]] = {}
_lock = threading.RLock()
_starting: dict[str, int] = {}
"""The backends whose factories are running, and in which thread."""


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


class BackendStatus(NamedTuple):
    name: str
    usable: bool
    device: str | None = None
    reason: str | None = None
    install: str | None = None


def register_backend(name: str, factory: Factory) -> None:
    """Make `get_backend(name)` call `factory()`, or `factory(device=...)` when a device is named.

    Registering a name again replaces it. Packages use the `anyattn.backends` entry point instead.

    Raises:
        ArgumentTypeError: `name` isn't a string, or `factory` isn't a function.
        ArgumentError: `name` is empty or holds a colon.
    """
    if not isinstance(name, str) or not callable(factory):
        raise ArgumentTypeError(
            f"name is {values.describe(name)} and factory {values.describe(factory)}; "
            "they must be a string and a function that returns a backend"
        )
    if not name or ":" in name:
        raise ArgumentError(
            f"name is {name!r}; it must not be empty or hold ':', which names a device"
        )
    with _lock:
        _registered[name] = factory
        for key in [key for key in _instances if key[0] == name]:
            del _instances[key]


@overload
def get_backend(
    name: Literal["cpu"], *, device: str | int | None = None, strict: bool = False
) -> Backend[NDArray[Any]]: ...
@overload
def get_backend(
    name: str | None = None, *, device: str | int | None = None, strict: bool = False
) -> Backend[Any]: ...
def get_backend(
    name: str | None = None, *, device: str | int | None = None, strict: bool = False
) -> Backend[Any]:
    """The backend called `name`, or else by `ANYATTN_BACKEND`, or else the best usable one.

    Args:
        name: such as "cpu". It may name a device too, as "cuda:1" does.
        device: which device, for a backend that has several.
        strict: raise `KernelDeclinedError` when all of an op's kernels decline a call, instead of
            using the fallback.

    Raises:
        ArgumentError: no backend has that name, it has no choice of device, or two different
            devices are named.
        BackendUnavailableError: the backend can't run here. The error says why, and what to
            install.
    """
    strict = values.flag("strict", strict)
    if name is None:
        name = _named_by_environment() or _best()
    if not isinstance(name, str):
        raise ArgumentTypeError(
            f"name is {values.describe(name)}; it must be a string such as 'cpu'"
        )
    name, _, suffix = name.partition(":")
    if suffix and device is not None and str(device) != suffix:
        raise ArgumentError(
            f"name gives device {suffix!r}, but device is {device!r}; give only one"
        )
    backend = backend_instance(name, suffix or (None if device is None else str(device)))
    return backend.as_strict() if strict else backend


def list_backends() -> list[BackendStatus]:
    """Every registered backend, with its device or with why it can't be used.

    Each entry has `name` and `usable`, and then `device`, or `reason` and an `install` command.
    """
    return [_status(name) for name in registered_names()]


def backend_of(array: object) -> Backend[Any]:
    """The backend that owns this `array`. It is never an emulated one.

    Raises:
        ArgumentTypeError: no usable backend owns it.
    """
    # cpu comes first, so that asking about a NumPy array starts no GPU. Emulators start slowly.
    names = [name for name in registered_names() if not name.endswith("-emulated")]
    for name in sorted(names, key=lambda name: name != "cpu"):
        if _is_real(name) and (backend := backend_instance(name)).owns(array):
            return backend
    raise ArgumentTypeError(
        f"array is {values.describe(array)}, which no usable backend owns; "
        "convert it with get_backend().asarray"
    )


def name_in_registry(is_wanted: Callable[[Any], bool]) -> str:
    """For pickling: what to give `get_backend`, in any process, for the backend that is wanted."""
    for (name, device), backend in _instances.copy().items():
        if is_wanted(backend):
            return name if device is None else f"{name}:{device}"
    raise ArgumentTypeError(
        "a backend and its caches are pickled by its name, but this one didn't come from "
        "get_backend; give its factory to register_backend, and then get it by that name"
    )


@functools.cache
def _entry_points() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # Slow to import.

    return {entry.name: entry for entry in entry_points(group="anyattn.backends")}


def registered_names() -> list[str]:
    return sorted({*_entry_points(), *_registered})


def _status(name: str) -> BackendStatus:
    try:
        return BackendStatus(name, True, backend_instance(name).device)
    except BackendUnavailableError as error:
        reason = error.reason.removeprefix(f"{name} is unusable: ")
        return BackendStatus(name, False, reason=reason, install=error.install)
    except AnyAttnError as error:
        return BackendStatus(name, False, reason=str(error))


def _is_real(name: str) -> bool:
    return _status(name).usable and not backend_instance(name).emulated


def _named_by_environment() -> str | None:
    setting = os.environ.get("ANYATTN_BACKEND", "").strip()
    name, colon, device = setting.partition(":")
    for spelling in (name, name.lower()):
        if spelling in registered_names():
            return spelling + colon + device
    if setting:
        raise ArgumentError(f"ANYATTN_BACKEND is {setting!r}, but {_no_such_backend(name)}")
    return None


def _no_such_backend(name: str) -> str:
    return (
        f"there is no backend called {name!r}; use one of {', '.join(registered_names())}, "
        "or `pip install` a package that provides it, or call register_backend"
    )


def _best() -> str:
    # If not even cpu is usable, asking for it gives the reason.
    return next(
        (name for name in _BEST_FIRST if name in registered_names() and _is_real(name)), "cpu"
    )


def backend_instance(name: str, device: str | None = None) -> Backend[Any]:
    """One a name and device, since a backend may own a GPU context that its arrays depend on."""
    if (backend := _instances.get((name, device))) is not None:
        return backend
    with _lock:
        if (name, device) not in _instances:
            _instances[name, device] = _create(name, device)
        return _instances[name, device]


def _create(name: str, device: str | None) -> Backend[Any]:
    if name not in registered_names():
        raise ArgumentError(_no_such_backend(name))
    if _starting.get(name, threading.get_ident()) != threading.get_ident():
        raise BackendUnavailableError(  # Its modules may be half imported, and locked for good.
            f"another thread was starting {name} when this process was forked; "
            'call get_backend before forking, or use the "spawn" start method'
        )
    try:
        _starting[name] = threading.get_ident()
        factory: Factory = _registered.get(name) or _entry_points()[name].load()
        if device is not None and not inspect.signature(factory).parameters:
            raise ArgumentError(f"device is {device!r}, but {name} has no choice of device")
        backend = factory() if device is None else factory(device=device)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(
            f"{name} is unusable: {error.reason}", error.install
        ) from error
    except AnyAttnError:
        raise
    except Exception as error:  # A broken plug-in must not take the other backends with it.
        reason = f"{name} failed to load: {type(error).__name__}: {error}"
        raise BackendUnavailableError(reason) from error
    finally:
        _starting.pop(name, None)
    if not hasattr(backend, "as_strict"):
        raise BackendUnavailableError(
            f"the factory of {name} returned {values.describe(backend)}; it must return a backend, "
            "such as GenericBackend(primitives, name=...)"
        )
    return backend
