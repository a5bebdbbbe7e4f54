#!/usr/bin/env python3
"""Write one-node models of ONNX Runtime's own operators, with random attributes, as cases for check.py.

The answers are ONNX Runtime's. For a form that it runs only on GPUs, they are those of an equivalent that its CPU runs.

    make_vendor_cases.py OUT [COUNT]
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from pathlib import Path
from random import choice, randint

import numpy as np
from vendor_attention import attention, group_query_attention, multi_head_attention, rotary_embedding
from vendor_case import Case, coin, floats, integers, maybe, sizes, some
from vendor_quantized import QUANTIZED_MAKERS

ACTIVATIONS = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.2], "HardSigmoid": [0.3, 0.4]}
CONV_ACTIVATIONS = ACTIVATIONS | {"Clip": [-0.5, 1.0], "HardSwish": [1 / 6, 0.5]}
GEMM_ACTIVATIONS = ACTIVATIONS | {
    "Elu": [0.7],
    "Selu": [1.5, 1.1],
    "ThresholdedRelu": [0.3],
    "Softplus": [],
    "Softsign": [],
}


def gelu(op: str) -> Case:
    x = floats(*sizes(randint(1, 4)))
    bias = floats(x.shape[-1])
    rest = {"BiasGelu": [bias], "FastGelu": [maybe(bias)]}.get(op, [])
    return Case(op, [x, *rest], some(alpha=choice([1.0, 0.6])) if op == "QuickGelu" else {})


def bias_add(op: str) -> Case:
    shape = sizes(3)
    x, bias, skip = floats(*shape), floats(shape[2]), floats(*shape)
    return Case(op, [x, bias, skip], expected=[x + bias + skip])


def bias_split_gelu(op: str) -> Case:
    x = floats(*sizes(2), 2 * randint(1, 5))
    bias = floats(x.shape[2])
    left, right = np.split(x + bias, 2, -1)
    return Case(op, [x, bias], expected=[left * Case("Gelu", [right]).answers()[0]])


def gate(op: str) -> Case:
    batch, tokens, heads, length = sizes(4)
    x, y = floats(batch, tokens, heads * length), floats(batch, tokens, heads * length)
    if op == "GatedAdd":
        return Case(op, [x, y, floats(batch, tokens, 1)])
    if op == "GatedRMSNorm":
        return Case(op, [x * 0.01, floats(length), y], some(epsilon=0.1, activation=choice(["swish", "sigmoid"])))
    rate = maybe(y)
    return Case(op, [x, floats(x.shape[2]), floats(x.shape[2]), rate], outputs=[True, rate is not None])


def gemm_fast_gelu(op: str) -> Case:
    batch, rows, depth, columns = sizes(4)
    x, weight, bias = floats(batch, rows, depth), floats(depth, columns), maybe(floats(columns))
    return Case(op, [x, weight, bias], expected=Case("FastGelu", [x @ weight, bias]).answers())


def fused_matmul(op: str) -> Case:
    (rows, depth, columns), batch = sizes(3), sizes(randint(0, 2))
    attributes, operands = some(alpha=0.3, transA=1, transB=1), []
    for side, matrix in ("A", [rows, depth]), ("B", [depth, columns]):
        first, last = matrix[::-1] if f"trans{side}" in attributes else matrix
        if batch and op == "FusedMatMul" and coin():
            attributes[f"transBatch{side}"] = 1
        operands.append(
            floats(first, *batch, last) if f"transBatch{side}" in attributes else floats(*batch, first, last)
        )
    return Case(op, operands, attributes)


def fused_gemm(op: str) -> Case:
    (rows, depth, columns), activation = sizes(3), choice(list(GEMM_ACTIVATIONS))
    names = ["activation_alpha", "activation_gamma" if activation == "Selu" else "activation_beta"]
    attributes = some(alpha=0.7, beta=1.5, transA=1, transB=1) | dict(zip(names, GEMM_ACTIVATIONS[activation]))
    a = floats(depth, rows) if "transA" in attributes else floats(rows, depth)
    b = floats(columns, depth) if "transB" in attributes else floats(depth, columns)
    return Case(op, [a, b, maybe(floats(columns))], attributes | {"activation": activation})


def conv(op: str) -> Case:
    rank, groups, (batch, channels, filters) = choice([1, 2, 2]), randint(1, 2), sizes(3)
    x = floats(batch, groups * channels, *(4 + size for size in sizes(rank)))
    weight, bias = floats(groups * filters, channels, *sizes(rank, 3)), maybe(floats(groups * filters))
    padding = choice([some(pads=sizes(2 * rank, 2), dilations=sizes(rank, 2)), {"auto_pad": "SAME_UPPER"}])
    attributes = {"group": groups} | some(strides=sizes(rank, 2)) | padding
    [plain] = Case("FusedConv", [x, weight, bias], attributes).answers()
    if op == "NhwcConv":
        x, weight, plain = (np.moveaxis(array, 1, -1) for array in (x, weight, plain))
        return Case(op, [x, weight, bias], attributes, expected=[plain])
    activation = choice(list(CONV_ACTIVATIONS))
    attributes |= {"activation": activation, "activation_params": CONV_ACTIVATIONS[activation] or None}
    return Case(op, [x, weight, bias, maybe(floats(*plain.shape))], attributes)


def simplified_layer_norm(op: str) -> Case:
    x = floats(*sizes(randint(1, 4)))
    axis = randint(-x.ndim, x.ndim - 1)
    return Case(op, [x, floats(*x.shape[axis:])], {"axis": axis} | some(epsilon=0.1), outputs=[True, coin()])


def skip_layer_norm(op: str) -> Case:
    shape = [*sizes(randint(1, 2)), randint(3, 9)]
    skip = choice([shape, [1, *shape[1:]], shape[1:]]) if len(shape) == 3 else shape
    vectors = [maybe(floats(shape[-1])) for _ in range(2 if op == "SkipLayerNormalization" else 1)]
    # Small values show the default epsilon.
    size = choice([1.0, 1e-3])
    inputs = [floats(*shape) * size, floats(*skip) * size, floats(shape[-1]), *vectors]
    return Case(op, inputs, some(epsilon=0.1), outputs=[True, coin(), coin(), coin()])


def embed_layer_norm(op: str) -> Case:
    (batch, tokens), width = sizes(2), randint(3, 9)
    segments, segment_table = (integers(0, 2, batch, tokens), floats(2, width)) if coin() else (None, None)
    mask = (np.arange(tokens) < integers(0, tokens + 1, batch, 1)).astype(np.int32)
    positions = integers(0, 8, choice([1, batch]), tokens)
    tables = [floats(11, width), floats(8, width), segment_table]
    inputs = [
        integers(0, 11, batch, tokens),
        segments,
        *tables,
        floats(width),
        floats(width),
        maybe(mask),
        maybe(positions),
    ]
    return Case(op, inputs, some(epsilon=0.1), outputs=[True, True, coin()])


def group_norm(op: str) -> Case:
    (batch, groups, members, height), width = sizes(4), randint(3, 5)
    channels, is_last, activation = groups * members, coin(), randint(0, 1)
    total = x = floats(batch, channels, height, width)
    gamma, beta, rest = floats(channels), floats(channels), []

    def laid_out(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, 1, -1) if is_last else array

    if op == "SkipGroupNorm":
        skip, bias = choice([floats(*x.shape), floats(batch, channels, 1, 1)]), maybe(floats(channels))
        total = x + skip + (0 if bias is None else bias[:, None, None])
        rest = [skip[:, :, 0, 0] if skip.shape != x.shape and coin() else laid_out(skip), bias]
    grouped = total.reshape(batch, groups, -1)
    normal = (grouped - grouped.mean(-1, keepdims=True)) / np.sqrt(grouped.var(-1, keepdims=True) + 0.1)
    y = normal.reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]
    expected = [laid_out(y / (1 + np.exp(-y)) if activation else y), laid_out(total)][: 2 if rest else 1]
    attributes = {"groups": groups, "activation": activation, "epsilon": 0.1, "channels_last": None if is_last else 0}
    return Case(op, [laid_out(x), gamma, beta, *rest], attributes, [True] * len(expected), expected)


# Each operator's maker, and its share of the cases.
MAKERS: dict[str, tuple[Callable[[str], Case], int]] = {
    "Attention": (attention, 6),
    "BiasAdd": (bias_add, 1),
    "BiasGelu": (gelu, 1),
    "BiasSplitGelu": (bias_split_gelu, 1),
    "EmbedLayerNormalization": (embed_layer_norm, 2),
    "FastGelu": (gelu, 1),
    "FusedConv": (conv, 3),
    "FusedGemm": (fused_gemm, 3),
    "FusedMatMul": (fused_matmul, 2),
    "GatedAdd": (gate, 1),
    "GatedRMSNorm": (gate, 1),
    "Gelu": (gelu, 1),
    "GemmFastGelu": (gemm_fast_gelu, 1),
    "GroupNorm": (group_norm, 1),
    "GroupQueryAttention": (group_query_attention, 12),
    "LinearAttentionGate": (gate, 1),
    "MRotaryEmbedding": (rotary_embedding, 2),
    "MultiHeadAttention": (multi_head_attention, 8),
    "NhwcConv": (conv, 1),
    "QuickGelu": (gelu, 1),
    "RotaryEmbedding": (rotary_embedding, 3),
    "SimplifiedLayerNormalization": (simplified_layer_norm, 1),
    "SkipGroupNorm": (group_norm, 2),
    "SkipLayerNormalization": (skip_layer_norm, 2),
    "SkipSimplifiedLayerNormalization": (skip_layer_norm, 2),
    "TransposeMatMul": (fused_matmul, 1),
} | QUANTIZED_MAKERS


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    out, count = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 550
    ops = [op for op, (_, share) in MAKERS.items() for _ in range(share)]
    for seed in range(count):
        random.seed(seed)
        np.random.seed(seed)
        op = ops[seed % len(ops)]
        MAKERS[op][0](op).write(out / f"vendor-{op}-{seed}")
    print(f"wrote {count} cases")


if __name__ == "__main__":
    main()
