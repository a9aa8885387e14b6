"""Compiles every form of every shader with Dawn, and prints their count and files' names.

Dawn holds a shader to the letter of WGSL, where wgpu lets a barrier in divergent code or an
infinite constant pass. The ops below are only recorded, and Dawn's null adapter runs nothing.
"""

import json
import os
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
from pydawn import utils
from pydawn import webgpu as dawn

from anyattn import ConvLayer, DeltaLayer
from anyattn.backends.webgpu.backend import backend_on
from anyattn.backends.webgpu.device.adapters import chosen_device
from anyattn.backends.webgpu.device.device import Device
from anyattn.conformance.suites import mods

FLOATS = "float32", "float16", "bfloat16"
FUNCTIONS = "exp expm1 log log1p sqrt tanh sin cos erfc relu leaky_relu sigmoid gelu silu mish"
FUNCTIONS += " softplus elu softmax log_softmax layer_norm rms_norm"


class Recorder(Device):
    def __init__(self):
        super().__init__(chosen_device(None).adapter)
        self.shaders = {}

    def run(self, program, operands):
        for stage in program:
            self.shaders.update({x.shader.source: x.shader.name for x in stage.dispatches})


def record_tensor_ops(be):
    for dtype in sorted(be.dtypes):
        x = be.full((5, 7), 1, dtype)
        for layout in (x, be.transpose(x)):
            be.where(be.equal(layout, layout), layout, layout)
            be.concat([layout, layout], 1), be.take(layout, [0], 1), be.sum(layout, 0)
        for target in sorted(be.dtypes):
            be.cast(x, target)
        if dtype != "bool":
            for op in ("add", "sub", "mul", "maximum", "less"):
                getattr(be, op)(x, x)
            be.max(x)
    be.arange(3), be.dropout(be.full((3,), 1), 0.5, True)


def record_float_ops(be, dtype):
    ones = partial(be.full, value=1, dtype=dtype)
    x, image, vector = ones((8, 8)), ones((2, 8, 8, 8)), ones((8,))
    for op in FUNCTIONS.split():
        getattr(be, op)(x)
    be.gelu(x, "tanh"), be.div(x, x), be.softmax_scaled_masked(x, 1)
    be.matmul(x, x), be.matmul(vector, x), be.linear(vector, x)
    be.conv2d(image, ones((8, 8, 3, 3))), be.conv2d(image, ones((8, 1, 3, 3)), groups=8)
    be.max_pool2d(image, 2), be.avg_pool2d(image, 2)
    be.batch_norm(image, vector, vector, training=True)
    be.rope(image, range(8)), be.rope(image, range(8), inv_freq=ones((4,)))
    line, gates = ones((1, 8, 8, 8)), ones((1, 8, 8))
    be.gated_delta_rule(line, line, line, gates, gates), be.causal_conv1d(gates, x)
    cache = be.create_model_cache([DeltaLayer(8, 8, 8), ConvLayer(8, 8)], 8, dtype=dtype)
    with be.cache_step(cache, [8]) as step:
        step.causal_conv1d(gates, x, layer=1)
        step.gated_delta_rule(line, line, line, gates, gates, layer=0)


def record_attention(be, device):
    loud = np.float32([[[[300] + [1, -1] * 32]]])
    for teams, kernel, dim in product((True, False), ("decode", "flash"), (63, 64)):
        device.has_teams, x = teams, be.asarray(loud[..., :dim])
        cache = be.create_cache(1, 1, 8, dim, codec="int8")
        with mock.patch.object(device, "read", return_value=loud[0, ..., :dim]):
            be.update_cache(cache, x, x)  # It reads the keys back, to choose their center.
        be.using(kernel).cache_attention(x, cache, softcap=9)
    assert any("center_of" in source for source in device.shaders)
    for teams, dim, softcap, is_listed in product((True, False), (64, 576), (None, 9), (0, 1)):
        device.has_teams, x = teams, be.full((1, 1, 2, dim), 1)
        listed = be.arange(2) if is_listed else None
        be.using("decode").attention(x, x, x, softcap=softcap, key_indices=listed)
    storage = [*product(FLOATS, [None]), *product(FLOATS, ["fp8", "int8"]), ("float32", "int4")]
    for (dtype, codec), dim in product(storage, (7, 64, 127, 128)):
        x = be.full((1, 1, 2, dim), 1, dtype)
        cache = be.create_cache(1, 1, 8, dim, dtype=dtype)
        if codec:
            be.quantize_cache(cache, codec)
        for kernel in ("fused", "fallback")[codec == "int4" :]:
            be.using(kernel).update_cache(cache, x, x)
        be.get_cache(cache)
        for teams, kernel, softcap in product((True, False), ("decode", "flash"), (None, 9)):
            device.has_teams = teams
            be.using(kernel).cache_attention(x, cache, softcap=softcap, return_lse=teams)


def record_vjp(be):
    for dtype, dim, softcap in product(FLOATS, (7, 64, 128), (None, 9)):
        x, lse = be.full((1, 1, 2, dim), 1, dtype), be.full((1, 1, 2), 1)
        sinks = softcap and be.full((1,), 1)
        be.using("flash").attention_vjp(x, x, x, x, lse, x, softcap=softcap, sinks=sinks)


def record_mods(be):
    """The kit's mods, which have every kind of step between them."""
    x, lse, table = be.full((1, 1, 2, 8), 1), be.full((1, 1, 2), 1), be.full((4, 11), 1)
    for options in (
        {"score_mod": mods._all_floats, "mod_arrays": [table]},
        {"mask_mod": mods._all_integers, "mod_arrays": [be.arange(11), be.less(table, 2)]},
    ):
        for kernel in ("decode", "flash"):
            be.using(kernel).attention(x, x, x, return_max=True, **options)
    be.using("flash").attention_vjp(x, x, x, x, lse, x, score_mod=mods._fixed_score)


def dawn_device():
    utils.supported_backends["Null"] = dawn.WGPUBackendType_Null
    os.environ["BACKEND_TYPE"] = "Null"
    adapter = utils.request_adapter_sync(dawn.WGPUPowerPreference_HighPerformance)
    return utils.request_device_sync(adapter, [dawn.WGPUFeatureName_Subgroups])


def complaint(compiler, source):
    # Dawn requires this line, and wgpu refuses it.
    enable = "enable subgroups;\n" if "subgroupShuffle" in source else ""
    try:
        utils.create_shader_module(compiler, enable + source)
    except RuntimeError as error:
        return str(error)[:1500]
    return None


DIVERGENT = """@compute @workgroup_size(8)
fn main(@builtin(local_invocation_index) i: u32) { if (i == 0u) { workgroupBarrier(); } }"""

if __name__ == "__main__":
    recorder = Recorder()
    backend = backend_on(recorder)
    recorder.probe_teams()
    record_tensor_ops(backend)
    for each in FLOATS:
        record_float_ops(backend, each)
    record_attention(backend, recorder)
    record_vjp(backend)
    record_mods(backend)
    compiler = dawn_device()
    complaints = {
        name: text for x, name in recorder.shaders.items() if (text := complaint(compiler, x))
    }
    report = {
        "count": len(recorder.shaders),
        "names": sorted(set(recorder.shaders.values())),
        "complaints": complaints,
        "refuses divergence": complaint(compiler, DIVERGENT) is not None,
    }
    print(json.dumps(report))
