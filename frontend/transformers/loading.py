"""Models that choose their code from a closed list of attention names, which ours is not on."""

import functools
import inspect
import re
import sys
import warnings
from typing import Any

from transformers import PreTrainedModel

from ..backend_api import ArgumentError

_CLOSED_LIST = re.compile(
    r'_CLASSES\[[\w.]*attn_implementation\]|_attn_implementation not in \("eager"'
)


@functools.cache
def _has_closed_list(module_name: str) -> bool:
    """No flag says so, and transformers too learns what a model supports from its source."""
    try:
        return bool(_CLOSED_LIST.search(inspect.getsource(sys.modules[module_name])))
    except (KeyError, OSError, TypeError):
        return False


def check_models_as_they_load() -> None:
    """They would fail before they called us, and transformers has no hook for that moment."""
    theirs = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(theirs)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = theirs(model, *args, **kwargs)
        if chosen != "anyattn" or not _has_closed_list(type(model).__module__):
            return chosen
        cause = f"{model.config.model_type} models know only transformers' own kinds of attention"
        if not model._supports_sdpa:
            raise ArgumentError(f'{cause}; load this one without attn_implementation="anyattn"')
        warnings.warn(f'{cause}, so this one runs on "sdpa" and not on "anyattn"', stacklevel=2)
        return "sdpa"

    PreTrainedModel.get_correct_attn_implementation = checked
