"""Random one-node models of ONNX Runtime's quantised operators."""

from __future__ import annotations

from collections.abc import Callable
from random import choice, randint

import numpy as np
from vendor_case import Case, coin, floats, integers, maybe, sizes, some


def codes(dtype: type, *shape: int, reach: int = 255) -> np.ndarray:
    """Bytes within `reach` of the least, or if they are signed, around 0."""
    low = 0 if dtype == np.uint8 else -(reach + 1) // 2
    return np.random.randint(low, low + reach + 1, shape).astype(dtype)


def weights(*shape: int) -> np.ndarray:
    """Of 7 bits, as ONNX Runtime's sums of whole bytes saturate on AVX2."""
    return codes(np.int8, *shape, reach=127)


def scales(*shape: int, size: float = 0.02) -> np.ndarray:
    return np.asarray(np.random.uniform(size, 2 * size, shape), np.float32)


def parameters(dtype: type, size: float = 0.02) -> list[np.ndarray]:
    return [scales(size=size), codes(dtype)]


def operand(dtype: type, *shape: int) -> list[np.ndarray]:
    return [codes(dtype, *shape), *parameters(dtype)]


def linear(op: str) -> Case:
    shape, dtype = sizes(3), choice([np.uint8, np.int8])
    x = floats(*shape) if op == "QuantizeLinear" else codes(dtype, *shape)
    return Case(op, [x, scales(shape[2]), codes(dtype, shape[2])], {"axis": 2})


def elementwise(op: str) -> Case:
    shape, dtype = sizes(randint(1, 3)), choice([np.uint8, np.int8])
    x, y, result = operand(dtype, *shape), operand(dtype, *shape), parameters(dtype, 0.05)
    if op in ("QLinearAdd", "QLinearMul"):
        return Case(op, [*x, *operand(dtype, shape[-1]), *result])
    if op == "QLinearWhere":
        return Case(op, [floats(*shape) > 0, *x, *y, *result], constants=(2, 3, 5, 6, 7, 8))
    if op == "QLinearConcat":
        return Case(op, [*result, *x, *y], {"axis": randint(-len(shape), len(shape) - 1)})
    if op == "QLinearSoftmax":
        result = [np.array(1 / 256, np.float32), np.array(np.iinfo(dtype).min, dtype)]
        return Case(op, [*x, *result], {"axis": -1, "opset": choice([11, 13])}, constants=(1, 2, 3, 4))
    return Case(op, [*x, *result], some(alpha=0.2) if op == "QLinearLeakyRelu" else {})


def sliding(op: str) -> Case:
    (batch, channels, filters), is_last = sizes(3), randint(0, 1)
    image = [4 + size for size in sizes(2)]
    x = operand(np.uint8, *([batch, *image, channels] if is_last else [batch, channels, *image]))
    attributes = {"channels_last": is_last}
    if op == "QLinearGlobalAveragePool":
        return Case(op, [*x, *parameters(np.uint8)], attributes)
    attributes |= some(strides=sizes(2, 2), pads=[1, 0, 1, 1])
    if op == "QLinearAveragePool":
        return Case(op, [*x, *parameters(np.uint8)], attributes | {"kernel_shape": [3, 3]} | some(count_include_pad=1))
    kernel = [weights(filters, channels, 3, 2), scales(filters), np.zeros(filters, np.int8)]
    inputs = [*x, *kernel, *parameters(np.uint8, 0.1), maybe(integers(-900, 900, filters))]
    return Case(op, inputs, attributes, constants=(3, 4, 5))


def matmul(op: str) -> Case:
    rows, depth, columns = sizes(3, 40)
    per_column = [columns] if coin() else []
    b, b_scale, b_zero = weights(depth, columns), scales(*per_column), codes(np.int8, *per_column, reach=9)
    a, a_scale, a_zero = operand(np.uint8, rows, depth)
    if op == "DynamicQuantizeMatMul":
        return Case(op, [floats(rows, depth), b, b_scale, b_zero, maybe(floats(columns))], constants=(1, 2, 3))
    if op == "MatMulIntegerToFloat":
        return Case(op, [a, b, a_scale, b_scale, a_zero, b_zero, maybe(floats(columns))], constants=(1, 3, 5))
    attributes = some(alpha=0.5, transB=1)
    inputs = [a, a_scale, a_zero, b.T.copy() if "transB" in attributes else b, b_scale, b_zero]
    result = parameters(np.uint8, 0.2) if coin() else []
    return Case(op, [*inputs, maybe(integers(-900, 900, columns)), *result], attributes, constants=(3, 4, 5))


def attention(op: str) -> Case:
    batch, tokens, heads, length = sizes(4)
    (x, x_scale, x_zero), width = operand(np.uint8, batch, tokens, 16), 3 * heads * length
    lengths = maybe(integers(1, tokens + 1, batch))
    inputs = [x, weights(16, width), floats(width), x_scale, scales(size=0.002), lengths, x_zero, codes(np.int8, reach=9)]
    return Case(op, inputs, {"num_heads": heads} | some(unidirectional=1), constants=(1, 2))


def lstm(op: str) -> Case:
    (steps, batch, depth, hidden), directions = sizes(4, 9), randint(1, 2)
    x, bias = floats(steps, batch, depth), floats(directions, 8 * hidden)
    matrices, rest = [weights(directions, rows, 4 * hidden) for rows in (depth, hidden)], []
    for _ in matrices:
        rest += [scales(directions, 4 * hidden, size=0.005), np.zeros((directions, 4 * hidden), np.int8)]
    attributes = {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    # ONNX Runtime also rounds the inputs and the state, which fusegraph leaves as floats.
    real = [(matrix * scale[:, None]).transpose(0, 2, 1).copy() for matrix, scale in zip(matrices, rest[::2])]
    expected = Case("LSTM", [x, *real, bias], attributes).answers()
    return Case(op, [x, *matrices, bias, *[None] * 4, *rest], attributes, expected=expected, constants=(1, 2, 8, 9, 10, 11))


def blocks(op: str) -> Case:
    bits, block, count, columns = choice([4, 4, 8]), choice([16, 32, 128]), randint(1, 3), randint(1, 70)
    packed, zero_points = codes(np.uint8, columns, count, block * bits // 8), codes(np.uint8, columns, -(-count * bits // 8))
    rest, attributes = [scales(columns, count), maybe(zero_points)], {"bits": bits, "block_size": block}
    if op == "GatherBlockQuantized":
        rows = integers(-columns, columns, *sizes(2))
        return Case(op, [packed.reshape(columns, -1), rows, *rest], attributes, constants=(0, 2, 3))
    depth = count * block - choice([0, 0, 5])
    inputs = [floats(*sizes(2), depth), packed, *rest, None, maybe(floats(columns))]
    return Case(op, inputs, attributes | {"K": depth, "N": columns}, constants=(1, 2, 3, 5))


# Each operator's maker, and its share of the cases.
QUANTIZED_MAKERS: dict[str, tuple[Callable[[str], Case], int]] = {
    "DequantizeLinear": (linear, 1),
    "DynamicQuantizeLSTM": (lstm, 1),
    "DynamicQuantizeMatMul": (matmul, 1),
    "GatherBlockQuantized": (blocks, 1),
    "MatMulIntegerToFloat": (matmul, 1),
    "MatMulNBits": (blocks, 3),
    "QAttention": (attention, 1),
    "QGemm": (matmul, 1),
    "QLinearAdd": (elementwise, 1),
    "QLinearAveragePool": (sliding, 1),
    "QLinearConcat": (elementwise, 1),
    "QLinearConv": (sliding, 1),
    "QLinearGlobalAveragePool": (sliding, 1),
    "QLinearLeakyRelu": (elementwise, 1),
    "QLinearMul": (elementwise, 1),
    "QLinearSigmoid": (elementwise, 1),
    "QLinearSoftmax": (elementwise, 1),
    "QLinearWhere": (elementwise, 1),
    "QuantizeLinear": (linear, 1),
}
