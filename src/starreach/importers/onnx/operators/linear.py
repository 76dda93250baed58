"""The handlers of MatMul, Gemm and Einsum. Either side, or both, may depend on the input."""

from math import prod
from typing import Any

import numpy as np

from starreach.base.arrays import Array, Floats
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.operators.elementwise import scaled, shifted
from starreach.importers.onnx.registry import ANY, Call, operator
from starreach.ir.tensor import SHORT_SUM, Tensor
from starreach.model.shapes import check_size


def _matrices(weight: Array, transposed: bool) -> Floats:
    matrices = np.atleast_2d(weight) if weight.ndim < 2 or not transposed else weight.mT
    return np.array(matrices, np.float64, order="C")


def _swap(x: Tensor) -> Tensor:
    return x.move(lambda slots: slots.mT)


def _apply(x: Tensor, weights: Floats) -> Tensor:
    """Multiply x [..., rows, inputs] by weights [..., outputs, inputs], with broadcasting."""
    lead = np.broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    check_size([*lead, x.shape[-2], weights.shape[-2]])
    x = x.move(lambda slots: np.broadcast_to(slots, lead + slots.shape[-2:]))
    if weights.size == np.prod(weights.shape[-2:]):
        return x.linear(weights.reshape(weights.shape[-2:]))
    weights = np.broadcast_to(weights, lead + weights.shape[-2:])
    parts = [x[index].linear(weights[index]) for index in np.ndindex(lead)]
    return x.builder.stack(parts).reshape(*lead, *parts[0].shape)


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {list(a.shape)} and {list(b.shape)} do not multiply")
    if a.builder.is_weight_matrix(b):
        return a.linear(_swap(b))
    if a.builder.is_weight_matrix(a):
        return _swap(_swap(b).linear(a))
    if a.shape[-2] > 1 and b.shape[-1] > 1:
        return a @ b
    check_size(np.broadcast_shapes((*a.shape, 1), (*b.shape[:-2], 1, *b.shape[-2:])))
    return (a[..., None] * b[..., None, :, :]).sum(-2)


@operator("MatMul", variable=ANY)
def matmul(call: Call, a: Any, b: Any) -> Tensor:
    rows = a[None] if a.ndim == 1 else a
    columns = b[:, None] if b.ndim == 1 else b
    if not isinstance(b, Tensor):
        result = _apply(rows, call.walker.prepared(b, _matrices, True))
    elif not isinstance(a, Tensor):
        result = _swap(_apply(_swap(columns), call.walker.prepared(a, _matrices, False)))
    else:
        result = _product(rows, columns)
    return result[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


@operator("Gemm", variable=ANY)
def _gemm(call: Call, a: Any, b: Any, c: Any = None) -> Tensor:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"it takes matrices, not shapes {list(a.shape)} and {list(b.shape)}")
    a = a.transpose(1, 0) if call.get("transA") else a
    alpha, beta = call.get("alpha", 1.0), call.get("beta", 1.0)
    if isinstance(b, Tensor):
        product = matmul(call, a, _swap(b) if call.get("transB") else b)
    else:
        weight = call.walker.prepared(b, _matrices, not call.get("transB"))
        product = _apply(call.builder.tensor(a), weight)
    # A kernel may add the products onto C. Lowering makes that one sum only for a plain matrix.
    if c is not None and a.shape[1] > SHORT_SUM and (isinstance(b, Tensor) or alpha != 1):
        c = call.builder.partial_sum([c], a.shape[1] + 1)
    # α stays out of the weights, since the product may underflow or overflow before it is scaled.
    return shifted(scaled(product, alpha), c if c is None or beta == 1 else c * np.float64(beta))


@operator("Einsum", variable=ANY)
def _einsum(call: Call, *operands: Any) -> Tensor:
    if len(operands) > 2:
        raise UnsupportedError("more than two operands are not supported")
    terms, result = _subscripts(call.get("equation"), [x.ndim for x in operands])
    a, b = (*operands, np.ones(()))[:2]
    left, right = ("".join(dict.fromkeys(term)) for term in (*terms, "")[:2])
    a, b = _arranged(a, terms[0], left), _arranged(b, (*terms, "")[1], right)
    sizes = dict(zip(left, a.shape, strict=True))
    for letter, n in zip(right, b.shape, strict=True):
        (sizes[letter],) = np.broadcast_shapes((n,), (sizes.get(letter, 1),))
    # As one batched matrix product, so each result is one sum, whichever axis a runtime sums first.
    inner = "".join(k for k in sizes if k not in result)
    batch = "".join(k for k in result if k in left and k in right)
    rows, columns = ("".join(k for k in t if k not in batch + inner) for t in (left, right))
    a, b = (
        _grouped(a, left, (batch, rows, inner), sizes),
        _grouped(b, right, (batch, inner, columns), sizes),
    )
    names = batch + rows + columns
    y: Tensor = _arranged(matmul(call, a, b).reshape(*(sizes[k] for k in names)), names, result)
    return y


def _grouped(x: Any, have: str, groups: tuple[str, ...], sizes: dict[str, int]) -> Any:
    """Give x one axis for each group of letters, and repeat it along the letters that it lacks."""
    want = "".join(groups)
    x = _arranged(x, have, "".join(k for k in want if k in have))
    units = tuple(at for at, k in enumerate(want) if k not in have)
    check_size(shape := [sizes[k] for k in want])

    def group(array: Array) -> Array:
        spread = np.broadcast_to(np.expand_dims(array, units), shape)
        return spread.reshape([prod(sizes[k] for k in letters) for letters in groups])

    return x.move(group) if isinstance(x, Tensor) else group(x)


def _arranged(x: Any, have: str, want: str) -> Any:
    def arrange(array: Array) -> Array:
        return np.asarray(np.einsum(f"{have}->{want}", array))

    return x.move(arrange) if isinstance(x, Tensor) else arrange(x)


def _subscripts(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return the operands' and the result's letters, with any ellipsis spelled out."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spare = "".join(k for k in "ZYXWVUTSRQPONMLKJIHGFEDCBA" if k not in equation)
    hidden = [rank - len(t.replace("...", "")) for t, rank in zip(terms, ranks, strict=True)]
    dots = spare[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(k for k in inputs if k.isalpha() and inputs.count(k) == 1))
    spelled = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return spelled, result.replace("...", dots)
