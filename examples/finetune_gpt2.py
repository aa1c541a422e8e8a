"""Fine-tunes GPT-2 on a text, saves it, and writes a sample. It needs ofx's `models` extra.

python examples/finetune_gpt2.py book.txt --steps 100
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
from texts import read_text
from tokenizers import Tokenizer

import ofx
from ofx import nn, optim


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes GPT-2 on a text, saves it, and writes a sample.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, default=Path("gpt2-tuned.safetensors"))
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")
    if options.output.is_dir() or options.output.resolve() == options.text.resolve():
        parser.error(f"--output must be a file other than the text, not {options.output}")
    try:
        text, local = read_text(options.text), Path(options.model, "tokenizer.json")
        model = ofx.models.from_pretrained(options.model).train()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not isinstance(model, ofx.models.GPT2):
        parser.error(f"{options.model} is a {type(model).__name__}, not a GPT-2")
    if options.length > model.config.n_positions:
        parser.error(f"--length is at most {model.config.n_positions} for this model")
    tokenizer = Tokenizer.from_file(str(local)) if local.exists() else Tokenizer.from_pretrained(options.model)
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    if len(tokens) < (fewest := options.length + options.batch):
        parser.error(f"{options.text} has {len(tokens)} tokens; --length and --batch need {fewest}")

    schedule = optim.with_warmup(optim.cosine_decay(options.rate, options.steps), options.steps // 10)
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(schedule, weight_decay=0.01))

    def loss(model: nn.Module, windows: ofx.Array, key: ofx.Array) -> ofx.Array:
        return nn.cross_entropy(nn.call(model, windows[:, :-1], key=key)[0], windows[:, 1:])

    @functools.partial(ofx.jit, donate_argnums=(0, 1))
    def step(model: nn.Module, state: Any, windows: ofx.Array, key: ofx.Array) -> tuple[Any, Any, ofx.Array]:
        value, grads = ofx.value_and_grad(loss)(model, windows, key)
        updates, state = optimizer.update(grads, state, model)
        return optim.apply_updates(model, updates), state, value

    windows = np.lib.stride_tricks.sliding_window_view(tokens, options.length + 1)
    epochs = nn.batches(windows, options.batch, seed=0, epochs=None)
    state, key = optimizer.init(model), ofx.random.key(0)
    print(f"Training on {ofx.devices()[0]}: {len(tokens):,} tokens")
    for number, batch in zip(range(1, options.steps + 1), nn.prefetch(epochs)):
        model, state, value = step(model, state, batch, ofx.random.fold_in(key, number))
        if number in (1, options.steps) or number % 10 == 0:
            print(f"step {number}: loss {float(value):.3f}", flush=True)
    ofx.save(options.output, model)
    print(f"Saved {options.output}; ofx.load(path, like=ofx.models.from_pretrained({options.model!r})) reads it.\n")
    print(tokenizer.decode(model.generate(tokens[:8], 48, key=key, top_k=40).tolist()))


if __name__ == "__main__":
    main()
