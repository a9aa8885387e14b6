"""Finds out which of MLX's transforms some arrays are under. MLX has no function that says."""

import io
import threading

import mlx.core as mx

_MARKER = mx.array(0)
_probe = threading.local()


@mx.compile
def _note_a_run(x: mx.array) -> mx.array:
    _probe.ran = True
    return x


def are_traced(arrays: list[mx.array]) -> bool:
    """Whether any of them depends on the inputs of `mx.grad`, `mx.compile` or another transform.

    A compiled function runs its Python code only the first time, unless its input is traced.
    """
    joined = mx.depends(_MARKER, arrays)
    for _ in range(2):
        _probe.ran = False
        _note_a_run(joined)
        if not _probe.ran:
            return False
    return True


def have_values(arrays: list[mx.array]) -> bool:
    """Computes them. Under `mx.compile` and `mx.vmap` they only stand for values to come."""
    try:
        mx.eval(arrays)
    except ValueError as error:
        if "transformations" not in str(error):
            raise
        return False
    return True


def may_be_recomputed(arrays: list[mx.array]) -> bool:
    """True in the second run of `mx.checkpoint`, whose inputs it passes through `mx.depends`."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *arrays)
    return '"Depends"' in graph.getvalue()
