"""From logits to the next token."""

from typing import NamedTuple

import ofx
import ofx.numpy as jnp
from ofx import Array, lax, nn


class Sampler(NamedTuple):
    """Each step is left out if its setting is None. The others are traced, so changing them compiles nothing."""

    key: Array | None
    temperature: float
    top_p: float | None
    repetition_penalty: float | None
    # The tokens that are never chosen, and those that are not chosen first.
    suppressed: Array | None
    suppressed_first: Array | None

    def choose(
        self, logits: Array, text: Array, is_token: Array, at: Array, is_first: Array, top_k: int | None
    ) -> Array:
        """The token for the column `at` of `text`, in which `is_token` marks those so far."""
        logits = logits.astype(jnp.float32)
        if (penalty := self.repetition_penalty) is not None:
            seen = jnp.zeros(logits.shape, bool).at[jnp.arange(len(text))[:, None], text].max(is_token)
            logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
        if self.suppressed is not None:
            logits = logits.at[:, self.suppressed].set(-jnp.inf)
        if self.suppressed_first is not None:
            logits = jnp.where(is_first, logits.at[:, self.suppressed_first].set(-jnp.inf), logits)
        if self.key is None:
            return logits.argmax(-1)
        # Subtract the maximum first, or a tiny temperature overflows.
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if top_k is not None or self.top_p is not None:
            best = jnp.sort(logits, descending=True) if top_k is None else lax.top_k(logits, top_k)[0]
            if self.top_p is not None:
                probabilities = nn.softmax(best)
                best = jnp.where(probabilities.cumsum(-1) - probabilities < self.top_p, best, jnp.inf)
            logits = jnp.where(logits < best.min(-1, keepdims=True), -jnp.inf, logits)
        return ofx.random.categorical(ofx.random.fold_in(self.key, at), logits)
