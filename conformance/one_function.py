"""The kit's verdict on one attention function, which needs no backend of its own."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from ..backend_api import ArgumentError, ArgumentTypeError, Backend, Kernel, KernelDeclinedError
from ..backend_api.calls import AttentionCall
from ..backend_api.checks.options import FIELD_AXES, MOD_OPTIONS
from ..backend_api.checks.values import describe
from ..backend_api.dtypes import FLOATS, dtype_name
from ..runtime.registry import get_backend
from .case import require
from .catalogue import cases
from .frameworks import Framework, framework
from .function_report import FunctionReport
from .runner import FAILED, INPUTS_RULE, PASSED, Run, dtypes_of, trial

_KERNEL = "fn"


def check_attention(
    fn: Callable[..., Any],
    *,
    arrays: str = "numpy",
    device: Any = None,
    features: Collection[str] = (),
    dtypes: Collection[Any] = ("float32",),
) -> FunctionReport:
    """Run the quick tier's attention cases on `fn(q, k, v, **options)`.

    `fn` has `attention`'s layout and conventions, on the arrays of "numpy", "torch", "mlx" or
    "jax". It is given `scale`, and those options named in `features` that a case sets. Cases that
    set any other are left out, as are those on which it raises NotImplementedError.
    """
    if not callable(fn):
        raise ArgumentTypeError(f"fn is {describe(fn)}; it must be a function of q, k and v")
    cpu = get_backend("cpu")
    handled = _known_features(cpu, features)
    names = tuple(dict.fromkeys(map(dtype_name, _listed("dtypes", dtypes))))
    if not names or not set(names) <= FLOATS:
        raise ArgumentError(f"dtypes is {dtypes!r}; give one or more of {sorted(FLOATS)}")

    takes_scale = _takes_scale(fn)
    run = partial(_run, fn, framework(arrays, device, names), takes_scale)
    check = partial(_declines, names, takes_scale)
    kernel = partial(Kernel, name=_KERNEL, op="attention", features=handled, check=check)
    strict, lenient = (cpu.with_kernels(kernel(run=x)) for x in (run, partial(_lenient, cpu, run)))

    chosen = [
        Run(case, dtype, _KERNEL)
        for case in cases()
        if (case.stage, case.op) == ("ops", "attention")
        for dtype in dtypes_of(case, names)
        if dtype in names
    ]
    trials, by_convention = {}, set()
    for each in chosen:
        trials[each] = trial(strict, each)
        if trials[each].status == FAILED and trial(lenient, each).status == PASSED:
            by_convention.add(each)
    return FunctionReport(trials, by_convention)


def _listed(name: str, value: Any) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Collection):
        raise ArgumentTypeError(f"{name} is {describe(value)}; it must be a tuple or list of names")
    return list(value)


def _known_features(cpu: Backend[Any], features: Collection[str]) -> list[str]:
    known = [x for x in inspect.signature(cpu.attention).parameters if x not in MOD_OPTIONS][3:]
    if unknown := [name for name in _listed("features", features) if name not in known]:
        raise ArgumentError(f"features has {unknown}; the options that can be checked are {known}")
    return [name for name in features if name != "scale"]


def _takes_scale(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind_partial(None, None, None, scale=1.0)
    except TypeError:
        return False
    except ValueError:  # A built-in function may have no signature to read.
        pass
    return True


def _declines(dtypes: Collection[str], takes_scale: bool, call: AttentionCall) -> str | None:
    if call.dtype not in dtypes:  # A generated case that is narrowed may try any.
        return f"does not handle {call.dtype}"
    is_default = call.scale == (call.sizes.head_dim or 1) ** -0.5
    return None if takes_scale or is_default else "does not handle scale"


def _options(call: AttentionCall) -> dict[str, Any]:
    """Those that the call sets."""
    options = {"scale": call.scale}
    for name, default in AttentionCall._field_defaults.items():
        value = getattr(call, name)
        if value is not None and (default is None or value != default):
            options[name] = value
    return options


def _run(fn: Callable[..., Any], arrays: Framework, takes_scale: bool, call: AttentionCall) -> Any:
    options = _options(call)
    if not takes_scale:
        del options["scale"]
    host = {"q": call.q, "k": call.k, "v": call.v}
    # Lengths and tables stay NumPy arrays, since not every framework has 64-bit integers.
    host |= {name: x for name, x in options.items() if name in FIELD_AXES}
    with arrays.on_device():
        given = {name: arrays.from_numpy(x) for name, x in host.items()}
        options |= given
        inputs = [options.pop(name) for name in "qkv"]
        try:
            with np.errstate(all="ignore"):  # The cases hold NaN and infinities on purpose.
                result = fn(*inputs, **options)
        except NotImplementedError as error:
            raise KernelDeclinedError(f"raised {error!r}") from error
        for name, x in given.items():  # The kit itself sees only the originals of these copies.
            unchanged = x is host[name] or arrays.to_numpy(x).tobytes() == host[name].tobytes()
            require(unchanged, f"{name} was changed. {INPUTS_RULE}")
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        wanted = "the pair (out, lse)" if call.return_lse else "one array"
        is_right = is_pair if call.return_lse else hasattr(result, "shape")
        require(is_right, f"returned {describe(result)}, but must return {wanted}")
        return tuple(map(arrays.to_numpy, result)) if is_pair else (arrays.to_numpy(result), None)


def _lenient(cpu: Any, run: Callable[[AttentionCall], Any], call: AttentionCall) -> Any:
    """`run`, but with the right answer wherever libraries differ by convention.

    A failure that this mends is one of convention. So a fault in the other rows of a case that has
    an empty row still counts as one of numerics.
    """
    inputs, options = (call.q, call.k, call.v), _options(call) | {"return_lse": True}
    right: tuple[Any, Any] = cpu.attention(*inputs, **options)
    with np.errstate(all="ignore"):
        is_finite = all(np.isfinite(x).all() for x in inputs)
    if call.scale <= 0 or 0 in call.sizes or not is_finite:
        return right
    is_empty: Any = np.isneginf(cpu.attention(*inputs, **options | {"sinks": None})[1])
    if not is_empty.any():
        return run(call)
    try:
        out, lse = run(call)
    except Exception:
        return right
    require((out.shape, out.dtype) == (right[0].shape, right[0].dtype), "wrong shape or dtype")
    out = np.where(is_empty[..., None], right[0], out)
    return out, None if lse is None else np.where(is_empty, right[1], lse)
