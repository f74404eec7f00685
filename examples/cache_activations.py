"""Cache a model's per-token hidden states for each line of a text file.

    pip install ".[torch,progress]" transformers
    python examples/cache_activations.py lines.txt

Interrupt it and run it again: it goes on with the lines that are missing. Element i belongs to
line i, blank lines included, and has shape (tokens, hidden size).
"""

import argparse
import hashlib
import sys
import time
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

import tastore


class Encoder:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).eval()
        self.width = self.model.config.hidden_size

    @torch.inference_mode()
    def __call__(self, lines: list[str]) -> list[torch.Tensor]:
        """Return each line's states without padding. Lines past the model's limit are cut."""
        tokens = self.tokenizer(lines, padding=True, truncation=True, return_tensors="pt")
        states = self.model(**tokens).last_hidden_state
        return [row[mask.bool()] for row, mask in zip(states, tokens.attention_mask, strict=True)]


def fill(cache: tastore.TensorArray, encode: Encoder, lines: list[str], batch_size: int) -> None:
    # Lines of similar length waste little on padding; scatter puts each where it belongs.
    missing = sorted(cache.missing().tolist(), key=lambda index: len(lines[index]))
    print(f"{len(lines) - len(missing)} of {len(lines)} lines are cached already.", flush=True)
    with tqdm(total=len(lines), initial=len(lines) - len(missing), unit=" lines") as bar:
        for start in range(0, len(missing), batch_size):
            indices = missing[start : start + batch_size]
            cache.scatter(indices, encode([lines[index] for index in indices]))
            bar.update(len(indices))


def read_back(
    cache: tastore.TensorArray, encode: Encoder, lines: list[str], batch_size: int
) -> None:
    started = time.perf_counter()
    tokens = sum(
        len(states) for batch in cache.batches(batch_size, shuffle=True) for states in batch
    )
    seconds = time.perf_counter() - started
    print(f"Read {tokens:,} tokens ({cache.nbytes / 2**20:.1f} MiB) shuffled in {seconds:.2f} s.")

    indices, batch = next(cache.batches(batch_size, shuffle=True, seed=0, with_indices=True))
    fresh = [encode([lines[index]])[0].numpy() for index in indices]
    error = max(np.abs(one - other).max() for one, other in zip(batch, fresh, strict=True))
    print(f"On {len(batch)} lines, the largest difference from the model is {error:.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("cache", type=Path, nargs="?", help="default: its name, with .tastore")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text (default: UTF-8)")
    args = parser.parse_args()
    try:
        with args.text.open(encoding=args.encoding) as file:
            lines = [line.removesuffix("\n") for line in file]
    except (OSError, LookupError) as error:
        sys.exit(f"Cannot read {args.text}: {error}")
    except UnicodeError as error:
        sys.exit(f"Cannot read {args.text}: {error}. Name its encoding with --encoding.")
    if not lines:
        sys.exit(f"{args.text} has no lines.")

    encode = Encoder(args.model)
    # With these attrs, resuming with another model or a changed text is refused.
    attrs = {"model": args.model, "text": hashlib.sha256("\n".join(lines).encode()).hexdigest()}
    path = args.cache or Path(args.text.stem + ".tastore")
    try:
        with tastore.create(
            path,
            "float32",
            len(lines),
            element_shape=[None, encode.width],
            attrs=attrs,
            if_exists="open",
        ) as cache:
            fill(cache, encode, lines, args.batch_size)
            read_back(cache, encode, lines, args.batch_size)
    except tastore.TensorArrayError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to go on.")


if __name__ == "__main__":
    main()
