"""The conformance kit's verdict on torch's and MLX's own attention.

python examples/check_attention.py [torch] [mlx]

Each function is wrapped to take anyattn's options.
"""

import argparse
from typing import Any

from anyattn.conformance import check_attention


def torch_attention(
    q: Any, k: Any, v: Any, *, scale: float, causal: bool = False, mask: Any = None
) -> Any:
    import torch

    queries, keys = q.shape[2], k.shape[2]
    # torch aligns the first query with the first key, and anyattn the last with the last.
    if causal and (mask is not None or queries != keys):
        visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        causal, mask = False, visible if mask is None else visible & mask
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
    )


def mlx_attention(
    q: Any, k: Any, v: Any, *, scale: float, causal: bool = False, mask: Any = None
) -> Any:
    import mlx.core as mx

    if causal and mask is not None:
        raise NotImplementedError("MLX takes a mask or causal, but not both")
    return mx.fast.scaled_dot_product_attention(
        q, k, v, scale=scale, mask="causal" if causal else mask
    )


FUNCTIONS = {"torch": torch_attention, "mlx": mlx_attention}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", help="torch or mlx; both by default")
    names = parser.parse_args().frameworks or list(FUNCTIONS)
    if not set(names) <= set(FUNCTIONS):
        parser.error("the frameworks are torch and mlx")
    for name in names:
        report = check_attention(FUNCTIONS[name], arrays=name, features=("causal", "mask"))
        print(f"== {name}\n{report}\n")


if __name__ == "__main__":
    main()
