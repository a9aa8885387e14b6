"""Compiles the Triton kernels for a GPU that isn't there, and reads what the compiler made.

The backend's own host code chooses the tiles and the arguments. As a script, this prints a line of
JSON for each kernel that some calls would launch: `offline.py sm_90 forward-128 backward-64`.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget

import anyattn
from anyattn.backend_api.calls import AttentionCall, AttentionSizes
from anyattn.backend_api.plan import AttentionPlan
from anyattn.backends.cuda.assembly import assembled
from anyattn.backends.cuda.attention import forward
from anyattn.backends.cuda.emulator import Emulator
from anyattn.backends.cuda.tables import Tables

INSTRUCTIONS = "HGMMA", "QGMMA", "HMMA", "QMMA", "UTMALDG", "LDGSTS", "MUFU.TANH", "UTCHMMA"


class Compiler(Emulator):
    """It stands in for Triton's driver too, so it needs a process of its own."""

    def __init__(self, card):
        super().__init__(card)
        self.card = self.card._replace(processors=132)
        self.compiled = []
        triton.runtime.driver.set_active(self)

    def get_current_target(self):
        return GPUTarget("cuda", self.card.capability, 32)

    def get_current_device(self):
        return self.card.capability

    def get_current_stream(self, device):
        return 0

    def run_triton(self, kernel, launch, *args):
        compiled = kernel.warmup(*args, grid=launch.grid, **launch.options)
        needs, has = compiled.metadata.shared, self.card.shared_bytes
        if needs > has:  # As Triton finds when it loads a kernel.
            self.compiled.clear()
            raise triton.OutOfResources(needs, has, "shared memory")
        self.compiled.append(compiled)

    def lacks_cpp(self):
        return "only Triton is compiled"


def hot_loop(sass):
    """The shortest loop that rounds weights for a product: the one over unmasked tiles."""
    loops = []
    for jump in re.finditer(r"BRA.*\((\.L_x_\d+)\)", sass):
        body = sass[sass.find(f"{jump[1]}:") : jump.start()]
        if "MMA" in body and "F2FP" in body:
            loops.append(body)
    return min(loops, key=len, default="")


def overlapped(loop):
    """How many of a loop's exponentials are taken while a matrix product is under way."""
    is_under_way, count = False, 0
    for word in re.findall(r"HGMMA|WARPGROUP.DEPBAR.LE gsb0, 0x0|MUFU.EX2", loop):
        count += is_under_way and word == "MUFU.EX2"
        is_under_way = word == "HGMMA" or (is_under_way and word == "MUFU.EX2")
    return count


def facts(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", cubin.name]
        sass = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {
        "triton": triton.__version__,
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "loop_spills": len(re.findall(r" (LDL|STL)", hot_loop(sass))),
        "loop": Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\w+)", hot_loop(sass))),
        "overlapped": overlapped(hot_loop(sass)),
        "shared": kernel.metadata.shared,
        "instructions": [name for name in INSTRUCTIONS if f" {name}" in sass],
    }


def relative(score, b, h, i, j, table):
    return anyattn.mods.erf(score) + table[h, anyattn.mods.clamp(i - j, -4, 4)] * table[h, 0]


def striped(b, h, i, j, table):
    return (i - j) % 3 != j // 100


def launch(be, name):
    """`name` is `op-head_dim`, then any of a dtype, a codec and options, joined by dashes."""
    op, dim, *words = name.split("-")
    dtype = next((word for word in words if word.startswith("float")), "bfloat16")
    queries, dim = 1 if op == "decode" else 256, int(dim)
    heads = 2 if "ungrouped" in words else 8
    q, k = be.full((2, heads, queries, dim), 0, dtype), be.full((2, 2, 256, dim), 0, dtype)
    choices = {
        "softcap": 30.0,
        "alibi_slopes": torch.ones(heads),
        "sinks": torch.ones(heads),
        "bias": torch.zeros(queries, 256),
        "mask": torch.ones(queries, 256, dtype=torch.bool),
        "kv_lengths": [256, 9],
        "key_range": (3, None),
        "block_mask": torch.ones(1, dtype=torch.bool),
        "dropout_p": 0.1,
        "key_indices": torch.zeros(64, dtype=torch.int32),
    }
    options = {"causal": True} | {word: choices[word] for word in words if word in choices}
    options |= {"block_size": 24 if "narrow" in words else 128, "seed": 0}
    if "mods" in words:
        options |= {
            "score_mod": relative,
            "mask_mod": striped,
            "mod_arrays": [torch.ones(heads, 9)],
        }
    if "max" in words:
        options["return_max"] = True
    lse = torch.zeros(q.shape[:3])
    if "packed" in words:  # A decode beside a prefill chunk, as views of [T, H, D].
        q, k = (x[:1].transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k))
        lse, options["cu_seqlens_q"] = lse[:1], [0, 1, 256]
    if "table" in words:
        k = be.full((64, 16, 2, dim), 0, dtype).transpose(1, 2)
        options |= {"block_table": [range(64)] * 2, "kv_lengths": [1000, 300]}
    if op == "latent":  # Here the number is that of the query heads.
        cache = be.create_model_cache([anyattn.LatentLayer(576, 512)], 999, dtype=dtype)
        q, k = (be.full((1, heads, 1, 576), 0, dtype) for heads in (dim, 1))
        with be.cache_step(cache, 1) as step:
            step.attention(q, k, scale=1, **{x: choices[x] for x in words if x in choices})
    elif op in ("decode", "paged"):
        cache = be.create_cache(2, 2, 999, dim, dtype=dtype)
        for codec in {"fp8", "int8", "int4"} & {*words}:
            be.quantize_cache(cache, codec)
        if "centers" in words:
            k += 100
        for _ in range(1 if options.keys() & {"bias", "mask"} else 2):
            be.as_strict().using("fallback").update_cache(cache, k, k)
        be.cache_attention(q, cache, return_lse="centers" in words, **options)
    elif op == "backward":
        be.attention_vjp(q, k, k, q, lse, q, **options)
    elif op == "mend":
        call = AttentionCall(q, k, k, AttentionSizes(2, heads, 2, 256, 256, dim, dim), dtype, 1.0)
        call = call._replace(causal=True)
        tables = Tables(triton.runtime.driver.active, AttentionPlan(call))
        forward.mender(tables, call)(call, q, lse)
    elif op == "delta":
        gates, state = torch.zeros(2, heads, 1), torch.zeros(2, heads, dim, dim)
        be.gated_delta_rule(*(x[:, :, :1] for x in (k, k, q)), gates, gates, state=state)
    elif op == "conv":
        be.causal_conv1d(q[:1, 0], q[0, 0, :dim, :4], activation="silu", cu_seqlens=[0, 1, 256])
    elif op == "jvp":
        be.attention_jvp(q, k, k, q, k, k, **options)
    else:
        {"forward": be.attention, "fp8": be.flash_attention_fp8}[op](q, k, k, **options)


def main(*words):
    for word in words:
        if word.startswith("sm_"):
            device = Compiler(card := word)
            be = assembled("compiler", device).as_strict()
            continue
        launch(be, word)
        for kernel in dict.fromkeys(device.compiled):
            print(json.dumps({"card": card, "call": word, **facts(kernel)}), flush=True)
        device.compiled.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
