"""One adapter: its memory, its pipelines, and the batch of dispatches that waits for it."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from ....backend_api import BackendUnavailableError, OutOfMemoryError
from ....backend_api.dtypes import numpy_dtype
from ....backend_api.primitives import Shape
from ....runtime.interrupts import interrupts_deferred
from ..dispatch.layout import ITEM_BYTES, Layout, packed
from ..dispatch.pieces import ALIGNMENT, Limits
from ..dispatch.programs import STAGE_DISPATCHES, Program, Stage, dispatch, program_of
from ..dispatch.wgsl import Shader, with_stored_params
from .array import Array, Table
from .batch import Batch, Command
from .memory import SPARE_BYTES, Buffer, BufferPool, Memory, size_class

BATCH_STAGES = 1024
BATCHES_IN_FLIGHT = 4
"""Waiting for the GPU leaves it idle, but bounds the memory in flight and the delay of Ctrl-C."""
BIND_GROUPS = 2**14
TRANSFER_BYTES = 2**26
"""Bounds the staging memory of one upload or read-back."""
FORKED = (
    "WebGPU can't be used in a process that was forked after it started; "
    "use multiprocessing's 'spawn' method"
)
_PARAMS_BYTES = 1024
_TABLE_BYTES = 2**14
_ARENA_BYTES = 2**20
_KEPT_SCRATCH_BYTES = 2**21
# `Limits.work` and `.workgroups`. Watchdogs allow about 2 s, and a slow GPU of each kind should
# need a fraction of that.
_WORK_LIMITS = {"DiscreteGPU": (2**36, 1024), "IntegratedGPU": (2**33, 256), "CPU": (2**33, 16)}

_buffer_of = attrgetter("memory.buffer")


class Device:
    """Dispatches wait in one batch until a read-back, or until it holds enough work."""

    def __init__(self, adapter: Any, subgroups: bool = True, **lowered_limits: int) -> None:
        info = adapter.info
        self.adapter, self._lowered = adapter, lowered_limits
        self.name = f"{info['device']}, {info['backend_type']}"
        self.is_software = info["adapter_type"] == "CPU"
        self.features = ["subgroup"] if subgroups and "subgroup" in adapter.features else []
        limits = {key.replace("-", "_"): n for key, n in adapter.limits.items()} | lowered_limits
        work, workgroups = _WORK_LIMITS.get(info["adapter_type"], _WORK_LIMITS["IntegratedGPU"])
        self.limits = Limits(
            limits["max_buffer_size"] // ALIGNMENT * ALIGNMENT,
            # Below 2**31, so that a shader's indices fit either kind of integer.
            min(limits["max_storage_buffer_binding_size"], 2**31 - 1) // ALIGNMENT * ALIGNMENT,
            work,
            limits["max_compute_workgroup_storage_size"],
            workgroups,
        )
        self.storage_buffers = limits["max_storage_buffers_per_shader_stage"] - self.is_software
        """For a shader's operands. On a software adapter its parameters take one more."""
        self.read_backs = self.submissions = 0
        self.constant = lru_cache(maxsize=1024)(self._constant)
        self._sized = lru_cache(maxsize=4096)(self._layout_and_size)
        self._bindings = cache(self._new_bindings)
        self._lock = threading.RLock()
        self._pool = BufferPool(self._storage)
        self._pipelines: dict[str, Any] = {}
        self._bind_groups: dict[tuple[Any, ...], list[Any]] = {}
        self._scratch: Array | None = None
        self._staging: dict[int, Any] = {}
        self._batch = Batch()
        self._in_flight = 0
        self.failure: str | None = None

    @cached_property
    def gpu(self) -> Any:
        """Opened on first use, so that merely listing backends is cheap."""
        return self.adapter.request_device_sync(
            required_features=self.features, required_limits=self._lowered
        )

    @cached_property
    def has_teams(self) -> bool:
        """Whether subgroup shuffles can serve the teams of `shaders/team.wgsl`."""
        return bool(self.features) and self.probe_teams()

    def probe_teams(self) -> bool:
        verdicts = self.empty((128,), "int32")
        probe = dispatch(self.limits, "probe_teams", {"y": verdicts.layout}, 1, 0)
        self.run(program_of(self.limits, [probe]), {"y": verdicts})
        return bool(self.read(verdicts).all())

    def empty(self, shape: Shape, dtype: str) -> Array:
        layout, size = self._sized(shape, dtype)
        with self._lock:
            return Array(self, self._pool.reused(size) or self._fresh(size), layout)

    def scratch(self, floats: int) -> Array:
        """Room that lasts for one `run`. Runs don't overlap, so all share a small one."""
        if self._scratch is None:
            most = min(_KEPT_SCRATCH_BYTES, self.limits.binding, self.limits.buffer) // 4
            self._scratch = self.empty((most,), "float32")
        is_small = floats <= self._scratch.layout.shape[0]
        return self._scratch if is_small else self.empty((floats,), "float32")

    def upload(self, host: NDArray[Any], dtype: str) -> Array:
        layout, size = self._sized(host.shape, dtype)
        with self._lock, self._in_wgpu():
            if not self._batch.entries:
                self._pool.settle()
            memory = self._pool.idle(size) or self._fresh(size)
            data = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
            for start in range(0, len(data), TRANSFER_BYTES):
                part = data[start : start + TRANSFER_BYTES]
                if len(part) % 4:
                    part = np.concatenate([part, np.zeros(-len(part) % 4, np.uint8)])
                self.gpu.queue.write_buffer(memory.buffer.gpu, start, part)
                # Staging memory is freed only by a submission.
                work_each = self.limits.work // (2 * TRANSFER_BYTES) + 1
                self._batch.work += (len(part) + 2**14) * work_each
                if self._batch.work > self.limits.work:
                    self._submit()
        return Array(self, memory, layout)

    def table(self, host: NDArray[np.int32]) -> Table:
        """An operand for many runs. One that is too large for the arena is uploaded once."""
        if host.nbytes > _TABLE_BYTES:
            return Table(b"", self.upload(host, "int32").memory)
        return Table(host.tobytes(), self._arena)

    def read(self, x: Array) -> NDArray[Any]:
        """`x` is packed."""
        if not x.layout.size:
            return np.empty(x.shape, numpy_dtype(x.dtype))
        first = x.layout.offset * ITEM_BYTES[x.dtype]
        skipped, nbytes = first % 4, x.layout.nbytes
        data = np.empty((skipped + nbytes + 3) // 4 * 4, np.uint8)
        with self._lock, self._in_wgpu():
            self.read_backs += 1
            for start in range(0, len(data), TRANSFER_BYTES):
                part = data[start : start + TRANSFER_BYTES]
                self._read_into(part, x.memory.buffer, first - skipped + start)
            self._trim(SPARE_BYTES)
        return data[skipped : skipped + nbytes].view(numpy_dtype(x.dtype)).reshape(x.shape)

    def synchronize(self) -> None:
        with self._lock, self._in_wgpu():
            self._submit()
            self._wait()
            self._trim(SPARE_BYTES)

    def run(self, program: Program, operands: Mapping[str, Any]) -> None:
        """Adds an op's dispatches to the batch. An operand is an array or a table."""
        with self._lock:
            if self.failure:
                raise BackendUnavailableError(self.failure)
            for stage in program:
                key = stage.bindings, *map(_buffer_of, stage.operands_of(operands))
                groups = self._bind_groups.get(key) or self._bind(key, stage, operands)
                batch = self._batch
                if batch.work + stage.work > self.limits.work or len(batch.entries) >= BATCH_STAGES:
                    self.flush()
                    batch = self._batch
                key = (stage,)
                for name in stage.tables:
                    key += (operands[name].data,)
                commands = batch.commands.get(key) or self._place(key)
                batch = self._batch
                batch.entries.append((commands, groups))
                batch.work += stage.work

    def flush(self) -> None:
        """Sends the batch, without waiting for it."""
        with self._lock, self._in_wgpu():
            self._submit()

    def abandon(self) -> None:
        """For a forked child, which has none of the driver's threads."""
        self._lock = threading.RLock()
        self.failure = FORKED

    def _constant(self, data: bytes, dtype: str) -> Array:
        """A 0-d array. It is shared, so nothing may write to it."""
        return self.upload(np.frombuffer(data, numpy_dtype(dtype)).reshape(()), dtype)

    @cached_property
    def _nothing(self) -> Array:
        return self.empty((), "int32")

    @cached_property
    def _arena(self) -> Memory:
        # One more stage may go in once it counts as full.
        memory, size = Memory(), _ARENA_BYTES + STAGE_DISPATCHES * _PARAMS_BYTES + 8 * _TABLE_BYTES
        with self._in_wgpu():
            gpu = self.gpu.create_buffer(size=size, usage="UNIFORM|STORAGE|COPY_DST")
        memory.buffer = Buffer(gpu, _TABLE_BYTES, -1)
        return memory

    def _storage(self, size: int) -> Any:
        with self._in_wgpu():
            return self.gpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def _layout_and_size(self, shape: Shape, dtype: str) -> tuple[Layout, int]:
        """Of a new array, and of its buffer."""
        layout = packed(shape, dtype)
        if layout.nbytes > self.limits.buffer:
            raise OutOfMemoryError(
                f"a {dtype} array of shape {shape} needs {layout.nbytes} bytes, but one buffer "
                f"of {self.name} holds at most {self.limits.buffer}; split the array"
            )
        return layout, min(size_class(layout.nbytes), self.limits.buffer)

    def _fresh(self, size: int) -> Memory:
        with self._in_wgpu():
            self._trim(SPARE_BYTES)
            try:
                return self._pool.fresh(size)
            except OutOfMemoryError:
                self._trim(0)
                self.synchronize()  # Work in flight holds on to its buffers.
                return self._pool.fresh(size)

    def _trim(self, keep: int) -> None:
        if dropped := self._pool.trim(keep):
            groups = self._bind_groups.items()
            self._bind_groups = {key: x for key, x in groups if dropped.isdisjoint(key[1:])}

    @contextlib.contextmanager
    def _in_wgpu(self) -> Iterator[None]:
        """Wraps every call of wgpu. Its errors are all of one type, so their text is read."""
        if self.failure:
            raise BackendUnavailableError(self.failure)
        try:
            # Within wgpu, an interrupt would leave it unknown whether a batch was sent, or be
            # swallowed by a finaliser.
            with interrupts_deferred():
                yield
        except wgpu.GPUError as error:
            cause = str(error).strip().rpartition("\n")[2].strip()
            if "lost" in cause.lower():
                self._fail(cause)
                raise BackendUnavailableError(str(self.failure)) from error
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "enough memory" in cause:
                raise OutOfMemoryError(f"{self.name} is out of memory: {cause}") from error
            raise

    def _fail(self, cause: str) -> None:
        self.failure = (
            f"the WebGPU device {self.name} was lost, and its arrays with it ({cause}); "
            "start the process again"
        )

    def _new_bindings(self, kinds: tuple[str, ...]) -> Any:
        types = ["storage" if k in ("output", "scratch") else "read-only-storage" for k in kinds]
        buffers = [
            {
                "type": "read-only-storage" if self.is_software else "uniform",
                "has_dynamic_offset": True,
            }
        ] + [
            {"type": each, "has_dynamic_offset": kind == "table"}
            for each, kind in zip(types, kinds, strict=True)
        ]
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": buffer}
            for i, buffer in enumerate(buffers)
        ]
        return self.gpu.create_bind_group_layout(entries=entries)

    def _pipeline(self, shader: Shader) -> Any:
        if shader.source not in self._pipelines:
            with self._in_wgpu():
                code = with_stored_params(shader.source) if self.is_software else shader.source
                module = self.gpu.create_shader_module(label=shader.name, code=code)
                layouts = [self._bindings(shader.kinds)]
                self._pipelines[shader.source] = self.gpu.create_compute_pipeline(
                    layout=self.gpu.create_pipeline_layout(bind_group_layouts=layouts),
                    compute={"module": module, "entry_point": "main"},
                )
        return self._pipelines[shader.source]

    def _place(self, key: tuple[Any, ...]) -> list[Command]:
        stage, *tables = key
        pipelines = [self._pipeline(each.shader) for each in stage.dispatches]
        if len(self._batch.arena) > _ARENA_BYTES:
            self.flush()
        named = dict(zip(stage.tables, tables, strict=True))
        commands = self._batch.commands[key] = self._batch.placed(stage, pipelines, named)
        return commands

    def _bind(self, key: tuple[Any, ...], stage: Stage, operands: Mapping[str, Any]) -> list[Any]:
        @cache
        def group(kinds: tuple[str, ...], windows: tuple[tuple[str | None, int], ...]) -> Any:
            parts = [{"buffer": self._arena.buffer.gpu, "offset": 0, "size": _PARAMS_BYTES}]
            for name, start in windows:
                buffer = _buffer_of(operands[name] if name else self._nothing)
                size = min(buffer.size - start, self.limits.binding)
                parts.append({"buffer": buffer.gpu, "offset": start, "size": size})
            entries = [{"binding": i, "resource": part} for i, part in enumerate(parts)]
            return self.gpu.create_bind_group(layout=self._bindings(kinds), entries=entries)

        with self._in_wgpu():
            groups = [group(each.shader.kinds, each.windows) for each in stage.dispatches]
            if len(self._bind_groups) >= BIND_GROUPS:
                self._bind_groups.clear()
            self._bind_groups[key] = groups
        return groups

    def _submit(self, copy: tuple[Any, ...] | None = None) -> None:
        batch = self._batch
        if not (batch.entries or batch.work or copy):
            return
        encoder = self.gpu.create_command_encoder()
        if batch.entries:
            batch.encode(encoder)
            self.gpu.queue.write_buffer(self._arena.buffer.gpu, 0, bytes(batch.arena))
        if copy:
            encoder.copy_buffer_to_buffer(*copy)
        if self._in_flight >= BATCHES_IN_FLIGHT:
            self._wait()
        # On a lost device `finish` raises, whereas `submit` would abort the process.
        commands = encoder.finish()
        try:
            self.gpu.queue.submit([commands])
            self._batch = Batch()
        except BaseException as error:
            # Whether the batch ran is unknown, and running it twice would give wrong results.
            self._fail(f"a submission was cut short by {type(error).__name__}")
            raise
        self._pool.settle()
        self.submissions += 1
        self._in_flight += 1

    def _wait(self) -> None:
        if self._in_flight:
            self.gpu.queue.on_submitted_work_done_sync()
            self._in_flight = 0

    def _read_into(self, data: NDArray[np.uint8], source: Buffer, start: int) -> None:
        size = size_class(len(data))
        # Taken out while in use, so that one left half mapped by an error isn't met again.
        staging = self._staging.pop(size, None)
        staging = staging or self.gpu.create_buffer(size=size, usage="MAP_READ|COPY_DST")
        self._submit((source.gpu, start, staging, 0, len(data)))
        try:
            staging.map_sync("READ_NOSYNC", 0, len(data))
        except RuntimeError as error:
            self._fail(str(error))
            raise BackendUnavailableError(str(self.failure)) from error
        data[:] = np.frombuffer(staging.read_mapped(0, len(data), copy=False), np.uint8)
        staging.unmap()
        self._in_flight = 0
        if size <= 2**20:
            self._staging[size] = staging
