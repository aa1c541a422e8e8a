"""The perplexity and size of a language model, as published and quantized. It needs ofx's `models` extra.

python benchmarks/quantization.py [--model NAME] [text]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import ofx
from ofx import nn

LENGTH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="in UTF-8; by default Python's own help topics")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16, help=f"of {LENGTH} tokens, spread evenly over the text")
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokens = np.array(Tokenizer.from_pretrained(options.model).encode(text).ids, np.int32)
    windows = [
        tokens[start:][: LENGTH + 1] for start in np.linspace(0, len(tokens) - LENGTH - 1, options.windows, dtype=int)
    ]
    loss = ofx.jit(lambda model, window: nn.cross_entropy(model(window[:-1]), window[1:]))
    original = ofx.models.from_pretrained(options.model)
    for bits in 32, 8, 4:
        model = original if bits == 32 else nn.quantize(original, bits)
        perplexity = np.exp(np.mean([float(loss(model, window)) for window in windows]))
        print(
            f"{bits:2} bits: perplexity {perplexity:.2f}, {sum(x.nbytes for x in ofx.tree.leaves(model)) / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
