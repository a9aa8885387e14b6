"""What transformers sees as the layers of a `PagedCache`. The cache itself edits the pages."""

from typing import Any, NoReturn

from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer, LinearAttentionLayer

from ..backend_api import ArgumentError, ArgumentTypeError
from .pages import Pages

_NOT_A_TENSOR = (
    "the keys and values of a PagedCache's layer were used as tensors, but they lie in pages; "
    "use transformers' own cache"
)


class _NotATensorError(ArgumentTypeError, AttributeError):
    pass


class _NoTensor:
    """Stands where some models look for a layer's K or V. An edit of a copy would be lost."""

    def _refuse(self, *args: Any) -> NoReturn:
        raise _NotATensorError(_NOT_A_TENSOR)

    __getattr__ = __getitem__ = __mul__ = __rmul__ = __truediv__ = __add__ = __matmul__ = _refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentTypeError(_NOT_A_TENSOR)


class PagedLayer(DynamicLayer):  # type: ignore[misc]
    supports_early_init = False

    def __init__(self, pages: Pages, sliding_window: int | None = None) -> None:
        super().__init__()
        self.pages, self.sliding_window = pages, sliding_window
        self.is_sliding, self.is_initialized = sliding_window is not None, True
        self.keys = self.values = _NoTensor()
        self.record_past = False
        """While it is set, nothing is dropped that the next `crop` could need."""

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError("a PagedCache's layers are filled only through its own update")

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        window, seen = self.sliding_window, self.pages.seen()
        first = 0 if window is None else max(seen - window + 1, 0)
        return seen + query_length - first, first

    def get_seq_length(self) -> int:
        """The tokens seen, and not those held: transformers takes the next position from it."""
        return self.pages.seen()

    def activate_past_recording(self, **options: Any) -> None:
        self.record_past = True

    def _leave_to_the_cache(self, *args: Any) -> None:
        """The layers below reach these once they have edited the state that is their own."""

    reset = crop = reorder_cache = _leave_to_the_cache


class PagedHybridLayer(LinearAttentionLayer, PagedLayer):  # type: ignore[misc]
    """Attention beside a convolution or a recurrence, whose state stays transformers' own."""

    is_compileable = False
    get_seq_length = PagedLayer.get_seq_length

    def __init__(self, pages: Pages, sliding_window: int | None = None, **state: Any) -> None:
        PagedLayer.__init__(self, pages, sliding_window)
        LinearAttentionLayer.__init__(self, **state)


class PagedIndexedLayer(DynamicCompressedLayer, PagedLayer):  # type: ignore[misc]
    """Attention beside an indexer. One that pools its tokens keeps transformers' own state."""


class PagedStateLayer(LinearAttentionLayer):  # type: ignore[misc]
    """A convolution, or one and the delta rule. Any other state stays transformers' own."""

    is_compileable, is_croppable = False, True

    def __init__(self, pages: Pages, **state: Any) -> None:
        super().__init__(**state)
        self.pages = pages

    def get_seq_length(self) -> int:
        return self.pages.seen()

    def crop(self, tokens_to_remove: int) -> None:
        if any(self.is_conv_states_initialized.values()):
            super().crop(tokens_to_remove)
