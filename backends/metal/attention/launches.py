"""The launches of an attention call, bound once for all the layers of a step."""

import mlx.core as mx

from ....backend_api.calls import AttentionCall
from ....backend_api.codes import INT4, CodecName, sides_of
from ....backend_api.plan import AttentionPlan
from ....backend_api.primitives import Shape
from ..primitives import MLX_DTYPES, MlxPrimitives
from ..programs import Launch, Launcher
from . import inputs, schedule
from .schedule import Program, Stage

_STORED_TYPES = MLX_DTYPES | {"fp8": mx.uint8, "int8": mx.int8, "int4": mx.uint8}
_INPUTS = *inputs.NAMES, "plan", "earlier"

Outputs = dict[str, tuple[Shape, mx.Dtype]]


def storage_of(call: AttentionCall) -> CodecName:
    """The dtype or the codec of K and V."""
    return call.codes.codec if call.codes else call.pages.dtype if call.pages else call.dtype


class Launches:
    """For calls that differ from `like` only in their arrays, and have at least one row."""

    def __init__(
        self,
        p: MlxPrimitives,
        launcher: Launcher,
        programs: tuple[Program, ...],
        plan: AttentionPlan,
        like: AttentionCall,
    ) -> None:
        self._p, self._sizes, self._lse_shape = p, plan.sizes, like.lse_shape
        self._dtype, self._stored = MLX_DTYPES[like.dtype], sides_of(storage_of(like))
        self._inputs = inputs.Inputs(p, plan, like)
        self._no_partials = inputs.unread(mx.float32)
        *early, last = schedule.stages(plan, programs, inputs.listed_keys(like), not like.invariant)
        self._early = [(launcher(self._early_launch(stage)), stage.table) for stage in early]
        self._last, self._last_table = launcher(self._last_launch(last)), last.table
        self._only_merges = last.program is None

    def __call__(self, call: AttentionCall) -> tuple[mx.array, mx.array]:
        arrays, earlier = self._inputs.of(call), self._no_partials
        for run, table in self._early:
            partials = run([*arrays, table, self._no_partials])[2]
            # Keys are split only where there are few rows, so these are small.
            is_first = earlier is self._no_partials
            earlier = partials if is_first else self._p.concat([earlier, partials], 0)
        outputs = self._last([*(() if self._only_merges else arrays), self._last_table, earlier])
        return outputs[0], outputs[1]

    def _early_launch(self, stage: Stage) -> Launch:
        """It leaves, for each split of each row, its sums, its maximum and its total."""
        shape = stage.partials, self._sizes.value_dim + 2
        self._p.expect_room(shape, mx.float32)
        return self._launch(stage, {"partials": (shape, mx.float32)})

    def _last_launch(self, stage: Stage) -> Launch:
        sizes, dtype = self._sizes, self._dtype
        rows = sizes.batch, sizes.q_heads, sizes.queries
        # Metal binds no empty buffer.
        outputs: Outputs = {
            "out": ((*rows, sizes.value_dim or 1), dtype),
            "lse": (self._lse_shape, mx.float32),
        }
        if stage.program:
            return self._launch(stage, outputs)
        grid = stage.threadgroups, schedule.THREADS
        return Launch("merge", (("T", dtype),), ("plan", "earlier"), outputs, *grid)

    def _launch(self, stage: Stage, written: Outputs) -> Launch:
        dtype, (of_k, of_v), program = self._dtype, self._stored, stage.program
        assert program is not None
        template = (
            ("T", dtype), ("OF_K", _STORED_TYPES[of_k]), ("OF_V", _STORED_TYPES[of_v]),
            ("K_IS_INT4", of_k == INT4), ("V_IS_INT4", of_v == INT4),
            ("WIDTH", program.width(self._sizes)),
        )  # fmt: skip
        # A kernel has all three outputs, whichever it writes.
        unwritten: Outputs = {
            "out": ((1,), dtype), "lse": ((1,), mx.float32), "partials": ((1,), mx.float32),
        }  # fmt: skip
        outputs = unwritten | written
        grid = stage.threadgroups, schedule.THREADS
        return Launch(program.name, template, _INPUTS, outputs, *grid, mods=self._inputs.mod_source)
