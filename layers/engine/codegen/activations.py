"""Intrinsics for the activations and the exponential, in float32."""

import math
from collections.abc import Sequence
from typing import Any, assert_never, get_args

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from layers.engine.codegen.intrinsics import I32, call_llvm, primitive
from layers.engine.codegen.registers import (
    F32,
    create_constant,
    define_interleaved,
    emit_bound,
    emit_fma,
)
from layers.engine.target import LANES
from layers.ir.operators import Activation

# The logit of the normal distribution function is x times a polynomial in x². These are its coefficients, from the
# highest: those of PyTorch's tanh approximation, and a fit to the exact GELU with an absolute error under 4e-6.
_TANH_GELU_LOGIT = (0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi))
_GELU_LOGIT = (2.23823742e-06, -6.1109175e-05, -0.000250410101, 0.0729400141, 1.59565398)
_MAX_GELU_SQUARE = 36.0  # beyond which the fit diverges, and the distribution function is 0 or 1

# For int8, these activations are max(x, 0) - |x| / (p(|x|)**4 + 1), which needs no exponential. Each polynomial p is a
# least-squares fit, and gives an absolute error of about 1e-4.
_FAST_POLYNOMIALS: dict[Activation, tuple[float, ...]] = {
    "silu": (0.0003372062, 0.001690297, 0.03300001, 0.2489447, 1),
    "gelu": (0.009306266, -0.0208444, 0.07227308, 0.05181027, 0.4050302, 1),
    "gelu_tanh": (0.01266235, -0.03493768, 0.09327276, 0.03819671, 0.4079901, 1),
}
_EXP2_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(6, -1, -1))  # on [-1/2, 1/2]

BLOCK_SIZE = 4  # in registers, of the operands of these intrinsics
_FLOATS = ir.VectorType(F32, BLOCK_SIZE * LANES)
_INTS = ir.VectorType(I32, BLOCK_SIZE * LANES)


def _to_vector(lane_value: float) -> Value:
    return create_constant(_FLOATS, lane_value)


def _emit_polynomial(builder: IRBuilder, x: Value, coefficients: Sequence[float]) -> Value:
    result = _to_vector(coefficients[0])
    for coefficient in coefficients[1:]:
        result = emit_fma(builder, result, x, _to_vector(coefficient))
    return result


def _emit_exp2_factors(builder: IRBuilder, exponent: Value) -> tuple[Value, Value]:
    """Return a Taylor series and an integer power of two, whose product is two to the power of `exponent`."""
    exponent = emit_bound(builder, emit_bound(builder, exponent, ">", _to_vector(100.0)), "<", _to_vector(-100.0))
    # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, and 127 is the bias of a float's exponent.
    rounding_bias = _to_vector(1.5 * 2**23 + 127)
    rounded = builder.fadd(exponent, rounding_bias)
    remainder = builder.fsub(exponent, builder.fsub(rounded, rounding_bias))
    series = _emit_polynomial(builder, remainder, _EXP2_SERIES)
    biased_exponent = builder.bitcast(rounded, _INTS)
    return series, builder.bitcast(builder.shl(biased_exponent, create_constant(_INTS, 23)), _FLOATS)


def _emit_scaled_sigmoid(builder: IRBuilder, numerator: Value, x: Value, coefficients: Sequence[float]) -> Value:
    """Return `numerator * sigmoid(x * polynomial(x²))`."""
    coefficients = [coefficient * (-1 / math.log(2)) for coefficient in coefficients]
    square = emit_bound(builder, builder.fmul(x, x), ">", _to_vector(_MAX_GELU_SQUARE))
    factors = _emit_exp2_factors(builder, builder.fmul(x, _emit_polynomial(builder, square, coefficients)))
    return builder.fdiv(numerator, emit_fma(builder, *factors, _to_vector(1.0)))


def _emit_smooth_relu(builder: IRBuilder, x: Value, coefficients: Sequence[float]) -> Value:
    magnitude = call_llvm(builder, f"llvm.fabs.v{_FLOATS.count}f32", _FLOATS, x)
    root = _emit_polynomial(builder, magnitude, coefficients)
    square = builder.fmul(root, root)
    correction = builder.fdiv(magnitude, emit_fma(builder, square, square, _to_vector(1.0)))
    return builder.fsub(emit_bound(builder, x, "<", _to_vector(0.0)), correction)


def _emit_hardsigmoid(builder: IRBuilder, x: Value) -> Value:
    line = emit_fma(builder, x, _to_vector(1 / 6), _to_vector(0.5))
    return emit_bound(builder, emit_bound(builder, line, "<", _to_vector(0.0)), ">", _to_vector(1.0))


def _emit_activation(builder: IRBuilder, activation: Activation, x: Value, slope: Value) -> Value:
    match activation:
        case "sigmoid":
            return _emit_scaled_sigmoid(builder, _to_vector(1.0), x, [1])
        case "silu":
            return _emit_scaled_sigmoid(builder, x, x, [1])
        case "gelu":
            return _emit_scaled_sigmoid(builder, x, x, _GELU_LOGIT)
        case "gelu_tanh":
            return _emit_scaled_sigmoid(builder, x, x, _TANH_GELU_LOGIT)
        case "hardswish":
            return builder.fmul(x, _emit_hardsigmoid(builder, x))
        case "hardsigmoid":
            return _emit_hardsigmoid(builder, x)
        case "prelu":
            return builder.select(builder.fcmp_ordered("<", x, _to_vector(0.0)), builder.fmul(x, slope), x)
        case _:
            assert_never(activation)


@primitive
def activate(x: Any, slopes: Any, activation_index: Any, is_fast: Any) -> Any:
    """Apply the member of `Activation` at `activation_index`. `slopes` are for a PReLU, `is_fast` for int8."""
    activation = get_args(Activation)[activation_index.literal_value]

    def emit_vector(builder: IRBuilder, x: Value, slope: Value) -> Value:
        if is_fast.literal_value and activation in _FAST_POLYNOMIALS:
            return _emit_smooth_relu(builder, x, _FAST_POLYNOMIALS[activation])
        return _emit_activation(builder, activation, x, slope)

    return define_interleaved(emit_vector, x)


@primitive
def exp(x: Any) -> Any:
    """Return the exponential, limited to [2**-100, 2**100]."""

    def emit_vector(builder: IRBuilder, x: Value) -> Value:
        return builder.fmul(*_emit_exp2_factors(builder, builder.fmul(x, _to_vector(1 / math.log(2)))))

    return define_interleaved(emit_vector, x)


@primitive
def log(x: Any) -> Any:
    """Return the natural logarithm of positive normal numbers. LLVM's own would call the C library for each lane."""

    def emit_vector(builder: IRBuilder, x: Value) -> Value:
        # x = 2**power * mantissa, with the mantissa in [sqrt(1 / 2), sqrt(2)).
        bits = builder.bitcast(x, _INTS)
        mantissa_bits = create_constant(_INTS, 23)
        power = builder.ashr(builder.sub(bits, create_constant(_INTS, 0x3F3504F3)), mantissa_bits)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(power, mantissa_bits)), _FLOATS)
        # log(m) = 2 atanh((m - 1) / (m + 1))
        ratio = builder.fdiv(builder.fsub(mantissa, _to_vector(1.0)), builder.fadd(mantissa, _to_vector(1.0)))
        series = _emit_polynomial(builder, builder.fmul(ratio, ratio), [2 / n for n in (9, 7, 5, 3, 1)])
        result = emit_fma(builder, builder.sitofp(power, _FLOATS), _to_vector(math.log(2)), builder.fmul(ratio, series))
        return builder.select(builder.fcmp_ordered("ord", x, x), result, x)

    return define_interleaved(emit_vector, x)
