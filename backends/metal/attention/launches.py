"""The launches of an attention call, prepared once for all the layers that share its plan."""

from functools import partial

import mlx.core as mx

from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan
from ....backend_api.primitives import Shape
from ..primitives import MLX_DTYPES, MlxPrimitives
from ..programs import Launch, Launcher
from . import inputs, schedule
from .schedule import Program, Stage

_CODE_TYPES = {"fp8": mx.uint8, "int8": mx.int8}  # Kernels tell the codec by the type.
_INPUTS = *inputs.NAMES, "plan", "earlier"

Outputs = dict[str, tuple[Shape, mx.Dtype]]


def storage_of(call: AttentionCall) -> str:
    """The dtype or the codec of K and V."""
    return call.codes.codec if call.codes else call.pages.dtype if call.pages else call.dtype


class Launches:
    """For calls with this plan, dtype and storage, and at least one row. It keeps none of their
    arrays.
    """

    def __init__(
        self,
        p: MlxPrimitives,
        launcher: Launcher,
        programs: tuple[Program, ...],
        plan: AttentionPlan,
        dtype: str,
        storage: str,
    ) -> None:
        self._p, self._sizes = p, plan.sizes
        self._types = MLX_DTYPES[dtype], (MLX_DTYPES | _CODE_TYPES)[storage]
        self._tables = plan.derived("metal tables", inputs.tables_of)
        self._no_partials = inputs.unread(mx.float32)
        *early, last = plan.derived(programs, partial(schedule.stages, programs=programs))
        self._early = [(launcher(self._early_launch(stage)), stage.table) for stage in early]
        self._last, self._last_table = launcher(self._last_launch(last)), last.table
        self._only_merges = last.program is None

    def __call__(self, call: AttentionCall) -> tuple[mx.array, mx.array]:
        arrays, earlier = inputs.inputs_of(self._p, call, self._tables), self._no_partials
        if partials := [run([*arrays, table, earlier])[2] for run, table in self._early]:
            # Keys are split only where there are few rows, so these are small.
            earlier = partials[0] if len(partials) == 1 else self._p.concat(partials, 0)
        if self._only_merges:
            arrays = []
        outputs = self._last([*arrays, self._last_table, earlier])
        return outputs[0], outputs[1]

    def _early_launch(self, stage: Stage) -> Launch:
        """It leaves, for each split of each row, its sums, its maximum and its total."""
        shape = stage.partials, self._sizes.value_dim + 2
        self._p.expect_room(shape, mx.float32)
        return self._launch(stage, {"partials": (shape, mx.float32)})

    def _last_launch(self, stage: Stage) -> Launch:
        sizes, dtype = self._sizes, self._types[0]
        rows = sizes.batch, sizes.q_heads, sizes.queries
        # Metal binds no empty buffer.
        outputs: Outputs = {
            "out": ((*rows, sizes.value_dim or 1), dtype),
            "lse": (rows, mx.float32),
        }
        if stage.program:
            return self._launch(stage, outputs)
        grid = stage.threadgroups, schedule.THREADS
        return Launch("merge", (("T", dtype),), ("plan", "earlier"), outputs, *grid)

    def _launch(self, stage: Stage, written: Outputs) -> Launch:
        (dtype, stored), program = self._types, stage.program
        assert program is not None
        template = ("T", dtype), ("KV", stored), ("WIDTH", program.width(self._sizes))
        # A kernel has all three outputs, whichever it writes.
        unwritten: Outputs = {
            "out": ((1,), dtype), "lse": ((1,), mx.float32), "partials": ((1,), mx.float32),
        }  # fmt: skip
        outputs = unwritten | written
        return Launch(
            program.name, template, _INPUTS, outputs, stage.threadgroups, schedule.THREADS
        )
