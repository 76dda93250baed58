"""The handlers of `RotaryEmbedding`, and of `Attention` with its masks, caches and groups."""

from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.operators.elementwise import masked, shifted
from starreach.importers.onnx.operators.linear import matmul
from starreach.importers.onnx.registry import Call, operator
from starreach.ir.tensor import Tensor
from starreach.layers.attention import joined_heads, split_heads
from starreach.model.shapes import Shape

#: The codes of float32 and float64.
FULL_PRECISION = (1, 11)


def _bias(call: Call, mask: Array | None, lengths: Array | None, past: int, shape: Shape) -> Array:
    """Build what is added to scores [..., queries, keys], with −∞ where a key is hidden."""
    queries, keys = shape[-2:]
    bias, key, seen = np.zeros(()), np.arange(keys), np.ones((queries, keys), bool)
    if mask is not None:
        mask = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
        padding = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        bias = np.pad(mask, padding, constant_values=-np.inf)
    ahead = key - (np.arange(queries)[:, None] + past)
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        seen, ahead = seen & (key < lengths), ahead - (lengths - queries)
    if call.get("is_causal"):
        seen = seen & (ahead <= 0)
    for side, sign in (("left", -1), ("right", 1)):
        if (size := call.get(f"{side}_window_size", -1)) >= 0:
            seen = seen & (sign * ahead <= size)
    bias = np.where(seen, bias, -np.inf)
    if np.isneginf(bias).all(axis=-1).any():
        raise UnsupportedError("its mask leaves a query with no key; let padded steps see a key")
    return bias


@operator("Attention", variable=range(6))
def _attention(
    call: Call,
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Array | None = None,
) -> tuple[Any, ...]:
    q, k, v = map(call.builder.tensor, (q, k, v))
    flat, cap = q.ndim == 3, call.get("softcap", 0.0)
    if call.get("softmax_precision", 1) not in FULL_PRECISION:
        raise UnsupportedError("a softmax in 16 bits is not supported; export it in float32")
    if flat:
        heads = call.get("q_num_heads"), *[call.get("kv_num_heads")] * 2
        q, k, v = map(split_heads, (q, k, v), heads)
    past = 0 if past_key is None else past_key.shape[2]
    if past_key is not None:
        k, v = (call.builder.concatenate(pair, 2) for pair in ([past_key, k], [past_value, v]))
    keys, values = (x.move(lambda s: s.repeat(q.shape[1] // k.shape[1], 1)) for x in (k, v))
    scores = matmul(call, q, keys.transpose(0, 1, 3, 2))
    scores = scores * call.get("scale", q.shape[-1] ** -0.5)
    if cap:
        scores = (scores / cap).tanh() * cap
    if isinstance(mask, Tensor):
        scores, mask = shifted(scores, mask), None
    if (bias := _bias(call, mask, lengths, past, scores.shape)).any():
        scores = masked(scores, bias)
    result = matmul(call, scores.softmax(), values)
    return joined_heads(result) if flat else result, k, v


@operator("RotaryEmbedding")
def _rotary_embedding(
    call: Call, x: Tensor, cos: Array, sin: Array, positions: Array | None = None
) -> Tensor:
    """Turn pairs of each head's features by an angle that depends on the step.

    See Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding", 2021.
    """
    heads = split_heads(x, call.get("num_heads")) if x.ndim == 3 else x
    size = call.get("rotary_embedding_dim") or heads.shape[-1]
    cos, sin = ((table if positions is None else table[positions])[:, None] for table in (cos, sin))
    first: Any
    second: Any
    first, second = np.s_[..., : size // 2], np.s_[..., size // 2 : size]
    if call.get("interleaved"):
        first, second = np.s_[..., :size:2], np.s_[..., 1:size:2]
    a, b, slots = heads[first], heads[second], heads.slots.copy()
    slots[first] = x.builder.combine([(cos, a), (-sin, b)]).slots
    slots[second] = x.builder.combine([(sin, a), (cos, b)]).slots
    turned = Tensor(x.builder, slots)
    return joined_heads(turned) if x.ndim == 3 else turned
