"""The handlers of elementwise arithmetic and of activation functions."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

import numpy as np

from starreach.base.arrays import Array
from starreach.base.errors import UnsupportedError
from starreach.importers.onnx.registry import ANY, Call, operator
from starreach.ir.tensor import MAX_ATTENDED, SHORT_SUM, Tensor
from starreach.layers.activations import FUNCTIONS, clip, elu, hard_sigmoid, leaky_relu, selu
from starreach.model.tracer import deployed_in
from starreach.relaxations.functions import Fn
from starreach.relaxations.vectors.attention import SWALLOWED

MAX_POWER = 16


def _celu(x: Tensor, alpha: float) -> Tensor:
    """Compute α·(exp(x/α) − 1) below 0. With α < 0 the exponent is positive, unlike an ELU's."""
    exponent = clip(x, high=0) / alpha
    return x.relu() + alpha * (elu(exponent) if alpha > 0 else exponent.apply(Fn.EXP) - 1.0)


def _shrink(x: Tensor, lambd: float, bias: float) -> Tensor:
    """Compute x − bias above λ, x + bias below −λ and 0 between, as ramps and their jumps."""
    if lambd < 0:
        raise UnsupportedError("its lambd is negative, so its two cases overlap")
    terms: list[tuple[float, Tensor]] = []
    for sign, past in ((1.0, x - lambd), (-1.0, -lambd - x)):
        terms.append((sign, past.relu()))
        if bias != lambd:
            terms.append((sign * (lambd - bias), past.apply(Fn.STEP)))
    return x.builder.combine(terms)


#: Functions of one tensor, with their attributes' defaults in the order of their parameters.
UNARY: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "Relu": (Tensor.relu, {}),
    "Sigmoid": (Tensor.sigmoid, {}),
    "Tanh": (Tensor.tanh, {}),
    "LeakyRelu": (leaky_relu, {"alpha": 0.01}),
    "HardSigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "Elu": (elu, {"alpha": 1.0}),
    "Selu": (selu, {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}),
    "Celu": (_celu, {"alpha": 1.0}),
    "Swish": (lambda x, alpha: scaled(x, alpha).sigmoid() * x, {"alpha": 1.0}),
    "HardSwish": (FUNCTIONS["hard_swish"], {}),
    "Mish": (FUNCTIONS["mish"], {}),
    "Softplus": (FUNCTIONS["softplus"], {}),
    "Softsign": (FUNCTIONS["softsign"], {}),
    "Abs": (partial(leaky_relu, alpha=-1.0), {}),
    "Neg": (Tensor.__neg__, {}),
    **{
        name: (partial(Tensor.apply, function=Fn[name.upper()]), {})
        for name in (
            *("Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Floor", "Round", "Sin", "Cos", "Tan"),
            *("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
        )
    },
    "Expm1": (lambda x: x.apply(Fn.EXP) - 1.0, {}),
    "Log1p": (lambda x: (x + 1.0).apply(Fn.LOG), {}),
    "Shrink": (_shrink, {"lambd": 0.5, "bias": 0.0}),
    "Ceil": (lambda x: -(-x).apply(Fn.FLOOR), {}),
    "ThresholdedRelu": (lambda x, alpha: x * (x - alpha).apply(Fn.STEP), {"alpha": 1.0}),
    "Erfc": (lambda x: 1 - x.apply(Fn.ERF), {}),  # not ONNX, but Keras writes it for GELU
}


@operator(*UNARY)
def _unary(call: Call, x: Tensor) -> Tensor:
    function, defaults = UNARY[call.node.op]
    # Attributes are float32, and so are their defaults.
    return function(x, *(float(np.float32(call.get(*item))) for item in defaults.items()))


@operator("Gelu")
def _gelu(call: Call, x: Tensor) -> Tensor:
    return FUNCTIONS["gelu_tanh" if call.get("approximate") == "tanh" else "gelu"](x)


@operator("GeGLU", "SwiGLU", variable=ANY)
def _gated_unit(call: Call, gate: Any, value: Any) -> Tensor:
    gate = call.builder.tensor(gate)
    if call.node.op == "GeGLU":
        return scaled(_gelu(call, gate), value)
    return scaled(UNARY["Swish"][0](gate, call.get("alpha", 1.0)), value)


def _leaves_alone(x: Tensor, constant: Array | float, neutral: float) -> bool:
    return bool(np.all(constant == neutral)) and (
        np.broadcast_shapes(x.shape, np.shape(constant)) == x.shape
    )


def scaled(x: Tensor, factor: Any) -> Tensor:
    """Multiply x by a factor. Exporters multiply by constant ones, which need no node."""
    if isinstance(factor, Tensor):
        return x.apply(Fn.SQUARE) if np.array_equal(x.slots, factor.slots) else x * factor
    return x if _leaves_alone(x, factor, 1) else x * factor


def shifted(x: Tensor, term: Any) -> Tensor:
    """Add a term to x. None and constant zeros need no node."""
    if term is None or (not isinstance(term, Tensor) and _leaves_alone(x, term, 0)):
        return x
    total: Tensor = x + term
    return total


def _variable_first(*operands: Any) -> list[Any]:
    return sorted(operands, key=lambda operand: not isinstance(operand, Tensor))


def is_mask(call: Call, value: Any) -> bool:
    """Tell whether the node puts −∞, or a number that stands for it, among a softmax's scores."""
    hides = not isinstance(value, Tensor) and np.less(value, SWALLOWED).any()
    return bool(hides and call.node.op != "Mean" and call.node.feeds_softmax)


def masked(scores: Tensor, bias: Array) -> Tensor:
    """Add a mask to the scores of a softmax.

    The relaxation of `Softmax` covers a row that a negative mask absorbs, so the sum then needs no
    term for its rounding. Rows that are too long for that relaxation do.
    """
    covered = bias.max() < -SWALLOWED and max(scores.shape + bias.shape) <= MAX_ATTENDED
    with deployed_in(scores.builder, None) if covered else nullcontext():
        return scores.masked(bias)


@operator("Add", "Sum", variable=ANY)
def _add(call: Call, *terms: Any) -> Any:
    if len(terms) > SHORT_SUM:
        terms = tuple(call.builder.partial_sum([term], len(terms)) for term in terms)
    x, *others = _variable_first(*terms)
    if len(others) == 1 and is_mask(call, others[0]):
        return masked(x, others[0])
    return reduce(shifted, others, x)


@operator("Mean", variable=ANY)
def _mean(call: Call, *terms: Any) -> Any:
    return _add(call, *terms) / len(terms)


@operator("Sub", variable=ANY)
def _subtract(call: Call, a: Any, b: Any) -> Any:
    if isinstance(a, Tensor) and not isinstance(b, Tensor) and is_mask(call, -b):
        return masked(a, -b)
    return a - b


@operator("Mul", variable=ANY)
def _multiply(call: Call, a: Any, b: Any) -> Tensor:
    return scaled(*_variable_first(a, b))


@operator("Div", variable=ANY)
def _divide(call: Call, a: Any, b: Any) -> Any:
    if not isinstance(b, Tensor) and not b.all():
        raise UnsupportedError("divides by a constant zero; check the model's normalisation")
    return a / b


@operator("Mod", variable=ANY)
def _remainder(call: Call, a: Any, b: Any) -> Any:
    """Compute a − q·b, where q is a/b rounded down or, with `fmod`, towards 0."""
    ratio = _divide(call, a, b)
    if not call.get("fmod"):
        return a - ratio.apply(Fn.FLOOR) * b
    return a - (ratio.relu().apply(Fn.FLOOR) - (-ratio).relu().apply(Fn.FLOOR)) * b


@operator("Pow", variable=ANY)
def _pow(call: Call, x: Any, exponent: Tensor | Array) -> Tensor:
    if isinstance(exponent, Tensor):
        if isinstance(x, Tensor):  # It has a bound where the base is above 0.
            return (x.apply(Fn.LOG) * exponent).apply(Fn.EXP)
        if (x <= 0).any():
            raise UnsupportedError("an exponent that depends on the input needs a base above 0")
        return scaled(exponent, np.log(x.astype(np.float64))).apply(Fn.EXP)
    return _by_value(x, exponent, power)


def power(x: Tensor, p: float) -> Tensor:
    """Raise x to a constant power, by repeated squaring if that is a whole number."""
    if p == 0:
        return x.builder.tensor(np.ones(x.shape))
    if p < 0:
        return power(x, -p).apply(Fn.RECIPROCAL)
    if p == 0.5:
        return x.apply(Fn.SQRT)
    if not p.is_integer():
        return (x.apply(Fn.LOG) * p).apply(Fn.EXP)
    if p > MAX_POWER:
        raise UnsupportedError(f"powers above {MAX_POWER} are not supported")
    if p == 1:
        return x
    return power(x, p - 1) * x if p % 2 else power(x, p / 2).apply(Fn.SQUARE)


def _larger(x: Tensor, other: Any) -> Tensor:
    if not isinstance(other, Tensor) and other.size == 1 and other.ndim <= x.ndim:
        return clip(x, low=other.item())
    return x.maximum(other)


def _smaller(x: Tensor, other: Any) -> Tensor:
    if not isinstance(other, Tensor) and other.size == 1 and other.ndim <= x.ndim:
        return clip(x, high=other.item())
    return -(-x).maximum(-other)


@operator("Max", "Min", variable=ANY)
def _extreme(call: Call, *operands: Any) -> Any:
    return extreme(operands, largest=call.node.op == "Max")


def extreme(operands: Sequence[Any], *, largest: bool) -> Any:
    return reduce(_larger if largest else _smaller, _variable_first(*operands))


@operator("Clip", variable=ANY)
def _clip(call: Call, x: Any, low: Any = None, high: Any = None) -> Tensor:
    low = np.array(call.get("min", -np.inf)) if low is None else low
    high = np.array(call.get("max", np.inf)) if high is None else high
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return _smaller(_larger(call.builder.tensor(x), low), high)
    return clip(x, low.item(), high.item())


@operator("PRelu", variable=(0, 1))
def _parametric_relu(call: Call, operand: Any, slope: Tensor | Array) -> Tensor:
    x = call.builder.tensor(operand)
    if isinstance(slope, Tensor):
        return x.relu() - slope * (-x).relu()
    return _by_value(x, slope, leaky_relu)


def _by_value(x: Tensor, parameter: Array, function: Callable[[Tensor, float], Tensor]) -> Tensor:
    """Apply function(x, parameter) with broadcasting, in a node for each distinct parameter."""
    source, values = np.broadcast_arrays(x.slots, x.builder.finite(parameter))
    slots = np.empty(source.shape, np.int64)
    for value in np.unique(parameter).tolist():
        chosen = values == value
        slots[chosen] = function(Tensor(x.builder, source[chosen]), float(value)).slots
    return Tensor(x.builder, slots)
