"""The reproducible product, written from docs/reproducible.md. It shares no code with crossgemm.

It follows the specification step by step, in Python's unbounded integers and exact fractions,
and uses no slices or moduli. `matmul` is all that a caller needs.

Needs numpy and ml_dtypes.
"""

import math
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]
# Unlike NumPy's, it knows bfloat16.
finfo: Any = ml_dtypes.finfo

# By the bytes of the wider of the input and output types.
WIDTHS = {2: 23, 4: 31, 8: 62}


def quantise(line: list[float], width: int) -> tuple[list[int], int]:
    """Steps 1 to 3: the integers of a line, and its shift. They are 0 unless it is finite."""
    if not all(map(math.isfinite, line)) or not any(line):
        return [0] * len(line), 0
    exponent = math.frexp(max(map(abs, line)))[1]
    ratios = [x.as_integer_ratio() for x in line]

    def times_two_to(power: int) -> list[tuple[int, int]]:
        return [(top << max(power, 0), bottom << max(-power, 0)) for top, bottom in ratios]

    squares = sum(
        (abs(top) // bottom + 1) ** 2 for top, bottom in times_two_to(8 - exponent) if top
    )
    room = width - (squares.bit_length() + 1) // 2
    shift = 8 - exponent + (room if room >= 0 else room - 1)
    return [round(Fraction(*ratio)) for ratio in times_two_to(shift)], shift


def round_to(dtype: Any, value: float) -> float:
    """The nearest number of the type, ties to even. Casts may round twice, so this uses none."""
    if value == 0 or not math.isfinite(value):
        return value
    info = finfo(dtype)
    unit = Fraction(2) ** (max(math.frexp(value)[1] - 1, int(info.minexp)) - int(info.nmant))
    size = round(abs(Fraction(value)) / unit) * unit
    return math.copysign(math.inf if size > Fraction(float(info.max)) else float(size), value)


def dot_products(a: Array, b: Array, width: int) -> Array:
    """Steps 1 to 5 for one pair of float64 matrices."""
    rows = [quantise(line, width) for line in a.tolist()]
    cols = [quantise(line, width) for line in b.T.tolist()]
    left = np.array([integers for integers, _ in rows], dtype=object)
    right = np.array([integers for integers, _ in cols], dtype=object)
    sums = left @ right.T
    products = np.zeros(sums.shape)
    for row, col in np.ndindex(sums.shape):
        special = ~(np.isfinite(a[row]) & np.isfinite(b[:, col]))
        if special.any():
            products[row, col] = np.sum(a[row, special] * b[special, col])
        else:
            products[row, col] = np.ldexp(float(sums[row, col]), -rows[row][1] - cols[col][1])
    return products


def matmul(
    a: Array,
    b: Array,
    output: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Array | None = None,
    bias: Array | None = None,
    relu: bool = False,
) -> Array:
    """The product of two matrices, or of batches that broadcast as in `numpy.matmul`."""
    output = np.dtype(output or a.dtype)
    width = WIDTHS[max(a.dtype.itemsize, output.itemsize)]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = np.zeros((*batch, a.shape[-2], b.shape[-1]))
    with np.errstate(all="ignore"):
        if alpha != 0 and a.shape[-1] > 0:
            a, b = (np.broadcast_to(x.astype(np.float64), batch + x.shape[-2:]) for x in (a, b))
            for item in np.ndindex(batch):
                y[item] = alpha * dot_products(a[item], b[item], width)
        if beta != 0 and c is not None:
            y = y + beta * c.astype(np.float64)
        if bias is not None:
            y = y + bias.astype(np.float64)
        if relu:
            y = np.where(y <= 0, 0.0, y)
        result = np.array([round_to(output, value) for value in y.flat]).astype(output)
    # The quiet NaN with no sign and no payload: an infinity with the first fraction bit set.
    bits = result.view(f"u{output.itemsize}")
    infinity = int(np.array([math.inf]).astype(output).view(bits.dtype)[0])
    bits[np.isnan(y).ravel()] = infinity | 1 << (int(finfo(output).nmant) - 1)
    return result.reshape(y.shape)
