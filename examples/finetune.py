"""Fine-tunes a small transformers model on packed documents, with its dropout, on our kernels.

python examples/finetune.py notes.txt

Each paragraph of the files is a document. They lie end to end with no padding, and each token sees
only its own document, so the attention between documents is never computed.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyattn
import anyattn.transformers  # This import registers "anyattn".

DEFAULT_MODEL = "distilbert/distilgpt2"
NO_LABEL = -100


def packed_rows(documents: list[list[int]], length: int) -> list[dict[str, torch.Tensor]]:
    """The model's inputs for each row of `length` tokens. A long document goes on in the next."""
    tokens = torch.tensor([token for document in documents for token in document])
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    rows = []
    for ids, places in zip(tokens.split(length), positions.split(length), strict=True):
        # transformers starts a new document wherever the positions stop counting up.
        places = places.minimum(torch.arange(len(ids)))
        labels = ids.where(places > 0, NO_LABEL)  # No document predicts the start of the next.
        if places.any():
            rows.append(
                {"input_ids": ids[None], "position_ids": places[None], "labels": labels[None]}
            )
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on text files.")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="in UTF-8")
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="ID_OR_FOLDER")
    parser.add_argument("--steps", type=int, default=20, metavar="N")
    parser.add_argument("--tokens", type=int, default=1024, metavar="N", help="in each step")
    parser.add_argument("--rate", type=float, default=1e-4, help="the learning rate")
    parser.add_argument("--checkpointing", action="store_true", help="recompute to save memory")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="where to write the model")
    args = parser.parse_args(arguments)

    texts = [file.read_text("utf-8-sig") for file in args.files]
    paragraphs = [x.strip() for text in texts for x in text.split("\n\n") if x.strip()]
    if not paragraphs:
        parser.error("the files have no text")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype="float32", attn_implementation="anyattn"
    ).train()
    if not 2 <= args.tokens <= model.config.max_position_embeddings:
        parser.error(f"--tokens must be from 2 to {model.config.max_position_embeddings}")
    if args.checkpointing:
        model.activation_checkpointing_enable()
    documents = tokenizer([x + tokenizer.eos_token for x in paragraphs], verbose=False).input_ids
    rows = packed_rows(documents, args.tokens)
    print(f"{len(documents)} documents in {len(rows)} rows of up to {args.tokens} tokens")

    torch.manual_seed(0)  # It fixes the attention's dropout too.
    optimizer = torch.optim.AdamW(model.parameters(), args.rate, fused=True)
    for step in range(args.steps):
        start = time.perf_counter()
        # With a cache, transformers would take the row for one document.
        loss = model(**rows[step % len(rows)], use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        print(f"step {step + 1:4}  loss {loss.item():.4f}  {seconds:.2f} s", flush=True)
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    try:
        main()
    except (anyattn.AnyAttnError, OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
