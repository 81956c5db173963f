"""The limits of a graph, and the predicates in which its validity rules are written.

A graph may come from an untrusted file, so the predicates accept any object.
"""

from typing import Any

from layers.errors import GraphError

MAX_NODES = 100_000
MAX_ELEMENTS = 2**28  # in one value or one layer's weights: byte offsets are 32 bits wide
MAX_STRIDE = 64  # also limits a dilation and a pool's kernel size
MAX_PADDING = 1024

# Without VNNI, x86 adds the products of activation bytes and weights in 16 bits, which saturates beyond these.
MAX_NARROW_WEIGHT = 63  # for the external engines, which add two products
MAX_WEIGHT_SUM = 32767 // 255  # of the positive, and of the negative, weights whose products share 16 bits


def require(condition: object, message: str) -> None:
    """Raise GraphError with `message` unless `condition` is true."""
    if not condition:
        raise GraphError(message)


def is_int_in_range(number: Any, low: int, high: int) -> bool:
    """Return whether `number` is an int, and not a bool, in [low, high]."""
    return type(number) is int and low <= number <= high


def is_finite_number(number: Any) -> bool:
    """Return whether `number` is an int or a float that is finite in float32."""
    return type(number) in (int, float) and abs(number) < 1e38


def is_optional_scale(number: Any) -> bool:
    """Return whether `number` is None, or a quantization scale whose reciprocal is finite in float32."""
    return number is None or (is_finite_number(number) and number > 1e-30)
