"""The compiled loop behind `generate`.

Only the capacity of the cache is part of its shapes. Prompts are read in chunks by one loop and tokens are added by
another, and the lengths of both are traced, so few compilations serve every prompt and every count.
"""

import functools
from typing import Any, NamedTuple

import ofx
import ofx.numpy as jnp
from ofx import Array, lax, nn
from ofx.models.sampling import Sampler

_LEAST_CAPACITY, _LEAST_CHUNK, _MOST_CHUNK = 64, 32, 512


class Task(NamedTuple):
    """What stays the same while a batch of texts grows."""

    # Over `[batch, capacity]`: false at the padding of the prompts, and past the last token that may be added.
    mask: Array
    prompt_length: int
    # What a decoder has from its encoder, if it has one.
    context: Any
    sampler: Sampler
    end_tokens: Array


class Progress(NamedTuple):
    # The tokens, as `[batch, capacity]`. From `length` on it holds padding.
    text: Array
    length: Any
    # How many of them the caches have seen.
    cached: Any
    caches: list[nn.KVCache]
    has_ended: Any


def capacity_for(length: int) -> int:
    return max(1 << (length - 1).bit_length(), _LEAST_CAPACITY)


@functools.partial(ofx.jit, static_argnames="top_k", donate_argnames="progress")
def advance(model: Any, task: Task, progress: Progress, until: int, top_k: int | None) -> Progress:
    """Adds tokens until the texts have the length `until`, or all have ended."""
    columns = jnp.arange(task.mask.shape[1])
    positions = jnp.maximum(task.mask.cumsum(-1) - 1, 0)
    chunk = min(max(len(columns) // 8, _LEAST_CHUNK), _MOST_CHUNK)

    def run(progress: Progress, at: Array, count: int) -> tuple[Array, list[nn.KVCache]]:
        tokens, places = (lax.dynamic_slice_in_dim(x, at, count, 1) for x in (progress.text, positions))
        tokens = jnp.clip(tokens, 0, model.config.vocab_size - 1)  # Padding need not be a word.
        return model.decode(tokens, places, task.mask, task.context, progress.caches, at)

    def read_chunk(progress: Progress) -> Progress:
        # What the last chunk writes past the prompt is hidden by causality until it is written again.
        return progress._replace(caches=run(progress, progress.cached, chunk)[1], cached=progress.cached + chunk)

    def add_token(progress: Progress) -> Progress:
        text, length, _, _, has_ended = progress
        hidden, caches = run(progress, length - 1, 1)
        is_token, is_first = task.mask & (columns < length), length == task.prompt_length
        token = task.sampler.choose(model.logits(hidden[:, 0]), text, is_token, length, is_first, top_k)
        text = text.at[:, length].set(jnp.where(has_ended, text[:, length], token))
        return Progress(text, length + 1, length, caches, has_ended | (token[:, None] == task.end_tokens).any(1))

    progress = lax.while_loop(lambda progress: progress.cached < progress.length - 1, read_chunk, progress)
    return lax.while_loop(lambda progress: (progress.length < until) & ~progress.has_ended.all(), add_token, progress)
