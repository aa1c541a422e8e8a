"""ONNX Runtime's attention operators. Inside them, heads are `[batch, heads, length, width]`."""

from collections.abc import Sequence
from typing import Any, Literal

from ofx import Array, errors, nn
from ofx import numpy as jnp
from ofx.onnx.operators.fused import plus
from ofx.onnx.operators.quantization import integer_matmul
from ofx.onnx.operators.registry import operator
from ofx.onnx.values import Static, integer, widened


def _by_head(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _joined(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _scores(q: Array, k: Array, scale: float) -> Array:
    return jnp.matmul(q, k.mT, preferred_element_type=widened(q).dtype) * (scale or q.shape[-1] ** -0.5)


def _is_visible(mask: Array, batch: int, queries: int, keys: int) -> Array:
    """From where each row ends, where it ends and where it starts, or a flag for each key or each pair."""
    if mask.ndim == 1 and len(mask) in (batch, 2 * batch):
        bounds = mask.reshape(-1, batch, 1, 1, 1)
        return (jnp.arange(keys) < bounds[0]) & (jnp.arange(keys) >= (bounds[1] if len(bounds) > 1 else 0))
    if mask.ndim not in (2, 3):
        raise errors.ShapeError(f"Attention over a batch of {batch} takes no mask of the shape {mask.shape}.")
    return mask.reshape(batch, 1, -1, mask.shape[-1]) > 0


def _attend(
    q: Array, k: Array, v: Array, mask: Array | None, bias: Array | None, is_causal: int, filler: float, scale: float
) -> Array:
    scores, queries, keys = plus(_scores(q, k, scale), bias), q.shape[2], k.shape[2]
    if mask is not None:
        scores = scores + jnp.where(_is_visible(mask, len(q), queries, keys), 0, filler)
    if is_causal:
        scores = jnp.where(jnp.arange(keys) <= jnp.arange(keys - queries, keys)[:, None], scores, -jnp.inf)
    return _joined(nn.softmax(scores).astype(v.dtype) @ v)


def _attend_projected(
    projected: Array, sizes: Sequence[int], heads: int, past: Array | None, *settings: Any
) -> tuple[Array, ...]:
    q, k, v = (_by_head(x, heads) for x in jnp.split(projected, [sizes[0], sizes[0] + sizes[1]] if sizes else 3, -1))
    if past is not None:
        k, v = jnp.concatenate([past[0], k], 2), jnp.concatenate([past[1], v], 2)
    y = _attend(q, k, v, *settings)
    return (y, jnp.stack([k, v])) if k.shape == v.shape else (y,)


@operator("com.microsoft.Attention")
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    settings = mask, attention_bias, unidirectional, mask_filter_value, scale
    return _attend_projected(plus(x @ weights, bias), qkv_hidden_sizes, num_heads, past, *settings)


@operator("com.microsoft.QAttention", fixed=[3, 4])
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    projected = (integer_matmul(x, weights, x_zero, weight_zero) * widened(x_scale * weight_scale)).astype(bias.dtype)
    return _attend_projected(
        projected + bias, (), num_heads, past, mask, None, unidirectional, mask_filter_value, scale
    )


@operator(
    "com.microsoft.MultiHeadAttention",
    refuses=lambda node: (node["outputs"] > 3 and "the output qk") or (node["value"] is None and "packed inputs"),
)
def multi_head_attention(
    query: Array,
    key: Any = None,
    value: Any = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Any = None,
    *,
    outputs: int,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    width = query.shape[2]
    biases: Any = [None] * 3 if bias is None else jnp.split(bias, [width, 2 * width])
    # Keys and values with an axis for the heads come from a cache, and have their bias already.
    q, k, v = (x if x.ndim == 4 else _by_head(plus(x, b), num_heads) for x, b in zip((query, key, value), biases))
    if past_key is not None:
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)
    return _attend(q, k, v, mask, attention_bias, unidirectional, mask_filter_value, scale), k, v


def _rotated(x: Array, positions: Array, cos: Array, sin: Array, is_interleaved: int) -> Array:
    cos, sin, half = cos[positions][:, None], sin[positions][:, None], cos.shape[1]
    turned, rest = widened(x[..., : 2 * half]), x[..., 2 * half :]
    a, b = (turned[..., ::2], turned[..., 1::2]) if is_interleaved else jnp.split(turned, 2, -1)
    pairs = jnp.stack([a * cos - b * sin, a * sin + b * cos], -1 if is_interleaved else -2)
    return jnp.concatenate([pairs.reshape(turned.shape).astype(x.dtype), rest], -1)


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Array:
    heads = x if x.ndim == 4 else _by_head(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.size == 1:  # It is that of the first token.
        positions = positions.reshape(1, 1) + jnp.arange(heads.shape[2])
    used = slice(rotary_embedding_dim // 2 or None)
    y = _rotated(heads, positions, cos[:, used], sin[:, used], interleaved)
    return y if x.ndim == 4 else _joined(y)


@operator("com.microsoft.GroupQueryAttention", refuses=lambda node: node["outputs"] > 3 and "the output qk")
def group_query_attention(
    query: Array,
    key: Any,
    value: Any,
    past_key: Array | None,
    past_value: Array | None,
    last_places: Array,
    total_length: Static,
    cos: Any = None,
    sin: Any = None,
    positions: Array | None = None,
    attention_bias: Array | None = None,
    *,
    outputs: int,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: Literal[-1, 0] = 0,
    softcap: float = 0.0,
) -> tuple[Array, ...]:
    if key is None:
        q, k, v = jnp.split(_by_head(query, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = _by_head(query, num_heads), _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    (batch, _, length, _), last_places, total = q.shape, last_places.reshape(-1, 1), integer(total_length)
    # Prompts are padded on the right, and each row goes on from its own end.
    places = jnp.arange(length) + (jnp.zeros_like(last_places) if length == total else last_places + 1 - length)
    if do_rotary:
        positions = places if positions is None else positions.ravel()[0] + places if length == total else positions
        q, k = (_rotated(x, positions, cos, sin, rotary_interleaved) for x in (q, k))

    def present(past: Array | None, new: Array) -> Array:
        past = new[:, :, :0] if past is None else past
        room = jnp.pad(past, ((0, 0), (0, 0), (0, max(total - past.shape[2], 0)), (0, 0)))
        return room.at[jnp.arange(batch)[:, None], :, places].set(new.swapaxes(1, 2))

    k, v = present(past_key, k), present(past_value, v)
    keys, values = (jnp.repeat(x[:, :, :total], num_heads // kv_num_heads, 1) for x in (k, v))
    scores, behind = _scores(q, keys, scale), places[:, None, :, None] - jnp.arange(total)
    scores = plus(softcap * jnp.tanh(scores / softcap) if softcap else scores, attention_bias)
    is_visible = (behind >= 0) & (behind < (local_window_size if local_window_size > 0 else total))
    return _joined(nn.softmax(jnp.where(is_visible, scores, -jnp.inf)).astype(v.dtype) @ values), k, v
