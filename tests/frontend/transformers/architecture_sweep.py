"""Runs one shrunk architecture in every mode, with our attention and with eager."""

import copy
import functools
import inspect
from typing import NamedTuple
from unittest import mock

import torch
from shrunk_architectures import build, small_config
from transformers import AttentionInterface, AttentionMaskInterface

import anyattn
from anyattn.transformers import PagedCache, forward

TOKENS = torch.randint(3, 90, (3, 13), generator=torch.Generator().manual_seed(0))
TOKENS[0, 9:] = TOKENS[0, 2:6]  # A repeat, from which prompt lookup drafts.
UNPADDED = torch.ones_like(TOKENS[:1])
LEFT = (torch.arange(13) >= torch.tensor([[0], [3], [8]])).long()
BOTH_SIDES = torch.cat([LEFT[:2], LEFT[2:].flip(1)])
DOCUMENTS = torch.cat([torch.arange(5), torch.arange(8)]).expand(2, -1)
TOLERANCE = 1e-4
"""As a share of the largest logit."""


class Verdict(NamedTuple):
    kind: str
    """One of matched, refused, refused though sdpa runs, wrong and crashed."""
    detail: str


class Result(NamedTuple):
    verdicts: dict[str, Verdict]
    """For each mode that eager attention can run."""
    shows_faults: bool | None = None
    """Whether a slightly wrong attention is judged wrong. None if the model never calls ours."""
    has_needless_mask: bool = False


def _logits(model, mask=None, tokens=TOKENS, **options):
    tokens = tokens[: 2 if mask is None else len(mask)]
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = TOKENS[: len(tokens), :9].flip(1)
    logits = model(input_ids=tokens, attention_mask=mask, **options).logits
    return logits[mask.bool()] if mask is not None and logits.shape[:2] == mask.shape else logits


def _logits_if_it_takes(name, value, model, **options):
    if name not in inspect.signature(model.forward).parameters:
        raise NotImplementedError(f"the model has no {name}")
    return _logits(model, **{name: value}, **options)


def _generated(model, mask, paged=False, **options):
    if paged:
        options["cache"] = PagedCache(model)
    result = model.generate(
        input_ids=TOKENS[: len(mask)], attention_mask=mask, max_new_tokens=3, do_sample=False,
        num_beams=1, eos_token_id=None, forced_eos_token_id=None, use_cache=True,
        output_logits=True, return_dict_in_generate=True, disable_compile=True, **options,
    )  # fmt: skip
    return torch.stack(result.logits)


def _ragged(model):
    """Two requests at different positions, as the logits at `RAGGED` of a plain call."""
    caches = [root := PagedCache(model), copy.deepcopy(root)]
    calls = [TOKENS[0, :2], TOKENS[1, :9]], [TOKENS[0, 2:13], TOKENS[1, 9:10]]
    return torch.cat([forward(model, caches, tokens) for tokens in calls])


RAGGED = [0, 1, 0, 1], [1, 8, 12, 9]
_STATIC = {"cache_implementation": "static"}
MODES = {
    "plain": _logits,
    "padded": functools.partial(_logits, mask=BOTH_SIDES),
    "packed": functools.partial(_logits_if_it_takes, "position_ids", DOCUMENTS, use_cache=False),
    "logits_to_keep": functools.partial(_logits_if_it_takes, "logits_to_keep", 4),
    "generating": functools.partial(_generated, mask=LEFT),
    "drafting": functools.partial(_generated, mask=UNPADDED, prompt_lookup_num_tokens=3),
    "static": functools.partial(_generated, mask=UNPADDED, **_STATIC),
    "static-padded": functools.partial(_generated, mask=LEFT, **_STATIC),
}
PAGED_MODES = {"paged": "generating", "paged-drafting": "drafting"}
"""Each is another mode with a `PagedCache`, and is held to eager's result with its own cache."""


def _if_it_runs(work, *args):
    """None where transformers itself can't do it at these sizes."""
    try:
        return work(*args)
    except Exception:
        return None


def _judged(run, get_model, right, **options):
    try:
        ours = run(get_model(), **options)
    except anyattn.AnyAttnError as error:
        return Verdict("refused", str(error))
    except Exception as error:
        return Verdict("crashed", repr(error))
    if ours.shape != right.shape:
        return Verdict("wrong", f"shape {tuple(ours.shape)}, not {tuple(right.shape)}")
    error = float((ours - right).abs().max() / right.abs().max())
    return Verdict("matched" if error <= TOLERANCE else "wrong", f"off by {error:.2g}")


def _reads_its_padding(eager, right):
    """Then it has no right answer, since no attention promises anything at padded tokens."""
    other_padding = {"mask": BOTH_SIDES, "tokens": TOKENS.where(BOTH_SIDES.bool(), 91)}
    return _judged(_logits, lambda: eager, right, **other_padding).kind == "wrong"


def _shows_faults(ours, right):
    attend = AttentionInterface()["anyattn"]
    faulty = mock.Mock(wraps=lambda module, q, *a, **k: attend(module, q * 1.05, *a, **k))
    with mock.patch.dict(AttentionInterface._global_mapping, anyattn=faulty):
        verdict = _judged(_logits, ours, right)
    return verdict.kind == "wrong" if faulty.called else None


def _has_needless_mask(model):
    """A causal model that runs on sdpa must be spared a dense mask for an unpadded prompt."""
    config = model.config.get_text_config(decoder=True)
    if not model._supports_sdpa or getattr(config, "use_bidirectional_attention", None) is True:
        return False
    sizes = {"batch_size": 1, "q_length": 5, "kv_length": 5}
    return AttentionMaskInterface()["anyattn"](config=config, **sizes) is not None


@torch.no_grad()
def sweep(architecture):
    config = _if_it_runs(small_config, architecture)
    eager = config and _if_it_runs(build, architecture, config, "eager")
    if eager is None:
        return Result({})
    ours, sdpa = (
        functools.cache(functools.partial(build, architecture, config, attention))
        for attention in ("anyattn", "sdpa")
    )
    verdicts, rights = {}, {}
    for mode, run in MODES.items():
        right = rights[mode] = _if_it_runs(run, eager)
        if right is None or not right.isfinite().all():
            continue
        verdict = _judged(run, ours, right)
        if verdict.kind == "wrong" and mode == "padded" and _reads_its_padding(eager, right):
            verdict = _judged(_logits, ours, _logits(eager, LEFT), mask=LEFT)
        if verdict.kind == "refused" and _judged(run, sdpa, right).kind != "crashed":
            verdict = Verdict("refused though sdpa runs", verdict.detail)
        verdicts[mode] = verdict
    for mode, unpaged in PAGED_MODES.items():
        if unpaged in verdicts:
            verdicts[mode] = _judged(MODES[unpaged], ours, rights[unpaged], paged=True)
    if "paged" in verdicts and "plain" in verdicts and rights["plain"].shape[:2] == (2, 13):
        verdicts["forward"] = _judged(_ragged, ours, rights["plain"][RAGGED])
    if "plain" not in verdicts or verdicts["plain"].kind != "matched":
        return Result(verdicts)
    return Result(verdicts, _shows_faults(ours, rights["plain"]), _has_needless_mask(ours()))
