"""The dispatches that wait to be sent to a device."""

from collections.abc import Mapping, Sequence
from typing import Any

from wgpu.backends import wgpu_native

from ..dispatch.pieces import ALIGNMENT
from ..dispatch.programs import Stage

Command = tuple[Any, int, Any, int, int]
"""A pipeline's handle, the count and the C array of the dynamic offsets, and the grid."""


class Batch:
    """Parameters and small tables travel together in the *arena*, one buffer that dispatches
    address by dynamic offsets. So a bind group names only pooled buffers, and can be used again.
    """

    __slots__ = ("arena", "commands", "entries", "tables", "work")

    def __init__(self) -> None:
        self.entries: list[tuple[list[Command], Sequence[Any]]] = []
        """Each stage's commands, and its bind groups."""
        self.commands: dict[tuple[Any, ...], list[Command]] = {}
        """For each stage and the contents of its tables. A model's layers all find the first's."""
        self.arena = bytearray()
        self.tables = {b"": 0}
        """Where each lies in the arena."""
        self.work = 0

    def placed(
        self, stage: Stage, pipelines: Sequence[Any], tables: Mapping[str | None, bytes]
    ) -> list[Command]:
        """Puts a stage's parameters and tables in the arena."""
        commands = []
        for each, pipeline in zip(stage.dispatches, pipelines, strict=True):
            offsets = [len(self.arena)]
            self.arena += each.params
            for (name, _), kind in zip(each.windows, each.shader.kinds, strict=True):
                if kind == "table":
                    offsets.append(self._start_of(tables.get(name, b"")))
            array = wgpu_native.ffi.new("uint32_t[]", offsets)
            commands.append((pipeline._internal, len(offsets), array, *each.grid))
        return commands

    def encode(self, encoder: Any) -> None:
        """Records every dispatch in one compute pass.

        It calls `webgpu.h` itself, since wgpu-py's wrappers take four times as long. They would
        catch nothing here: WebGPU reports a pass's errors when its encoder is finished.
        """
        lib, compute = wgpu_native.lib, encoder.begin_compute_pass()
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        handle = compute._internal
        for commands, groups in self.entries:
            for index, (pipeline, count, offsets, x, y) in enumerate(commands):
                set_pipeline(handle, pipeline)
                set_bind_group(handle, 0, groups[index]._internal, count, offsets)
                dispatch(handle, x, y, 1)
        compute.end()

    def _start_of(self, table: bytes) -> int:
        if (start := self.tables.get(table)) is None:
            start = len(self.arena)
            self.arena += table + bytes(-len(table) % ALIGNMENT)
            self.tables[table] = start
        return start
