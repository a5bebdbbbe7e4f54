"""Random cases of ONNX Runtime's operators for attention and rotary embeddings."""

from __future__ import annotations

from dataclasses import replace
from random import choice, randint

import numpy as np
from vendor_case import Case, coin, floats, integers, maybe, sizes, some

POSITIONS = 24


def padding_mask(batch: int, queries: int, keys: int, *more: np.ndarray) -> np.ndarray | None:
    flags = [integers(0, 2, batch, keys), integers(0, 2, batch, queries, keys)]
    # A row that is all padding has only the rounding errors of its scores left.
    for mask in flags:
        mask[..., 0] = 1
    return choice([None, integers(1, keys + 1, batch), *flags, *more])


def score_bias(batch: int, heads: int, queries: int, keys: int) -> np.ndarray | None:
    return maybe(floats(choice([1, batch]), choice([1, heads]), queries, keys))


def angle_tables(pairs: int) -> list[np.ndarray]:
    angles = floats(POSITIONS, pairs)
    return [np.cos(angles), np.sin(angles)]


def attention(op: str) -> Case:
    batch, tokens, heads, length, width = sizes(5)
    past = maybe(floats(2, batch, heads, randint(0, 4), length))
    keys = tokens + (0 if past is None else past.shape[3])
    attributes = {"num_heads": heads} | some(scale=0.4, unidirectional=1, mask_filter_value=-3.0)
    widths = [heads * length] * 3
    if past is None and coin():
        widths[2] = heads * randint(1, 4)
        attributes["qkv_hidden_sizes"] = widths
    ends = integers(1, keys + 1, batch)
    starts = [] if "unidirectional" in attributes else [np.concatenate([ends, ends // 2])]
    mask = padding_mask(batch, tokens, keys, *starts)
    projection = [floats(batch, tokens, width), floats(width, sum(widths)), floats(sum(widths))]
    inputs = [*projection, mask, past, score_bias(batch, heads, tokens, keys) if past is None else None]
    return Case(op, inputs, attributes, [True, past is not None], named={(0, 1): "tokens", (4, 3): "past"})


def multi_head_attention(op: str) -> Case:
    batch, queries, new, heads, length, value_length = sizes(6)
    form = choice(["self", "past", "past", "cross", "cached", "packed_qkv", "packed_kv"])
    attributes = {"num_heads": heads} | some(scale=0.4, mask_filter_value=-3.0)
    if form in ("self", "past", "packed_qkv"):
        new, attributes = queries, attributes | some(unidirectional=1)
    if form not in ("self", "cross"):
        value_length = length
    past = randint(0, 4) if form == "past" else 0
    query, key = floats(batch, queries, heads, length), floats(batch, new, heads, length)
    value, bias = floats(batch, new, heads, value_length), maybe(floats(heads * (2 * length + value_length)))
    operands = [array.reshape(*array.shape[:2], -1) for array in (query, key, value)]
    if form == "cached":
        operands[1:] = key.swapaxes(1, 2), value.swapaxes(1, 2)
    rest = [bias, padding_mask(batch, queries, past + new), score_bias(batch, heads, queries, past + new)]
    rest += [floats(batch, heads, past, length) for _ in range(2 if form == "past" else 0)]
    has_present = form == "past" or form == "self" and length == value_length and coin()
    # A hidden key's score is the lowest float there, and minus infinity here.
    has_scores = form in ("past", "cached") and "unidirectional" not in attributes and coin()
    outputs = [True, has_present, has_present, has_scores]
    case = Case(op, [*operands, *rest], attributes, outputs, named={(0, 0): "batch", (0, 1): "queries"})
    if form == "packed_qkv":
        return replace(case, inputs=[np.stack([query, key, value], 3), None, None, *rest], expected=case.answers())
    if form == "packed_kv":
        return replace(case, inputs=[operands[0], np.stack([key, value], 3), None, *rest], expected=case.answers())
    return case


def group_query_attention(op: str) -> Case:
    (key_heads, group), length = sizes(2, 3), choice([16, 32])
    heads, phase = key_heads * group, choice(["prompt", "chunk", "token"])
    batch, tokens = 1 if phase == "chunk" else randint(1, 3), 1 if phase == "token" else randint(2, 5)
    total = tokens + (0 if phase == "prompt" else randint(1, 6))
    # Rows may be shorter than the longest, and the past may be a buffer with room to spare.
    last = integers(0, total, batch)
    last[0] = total - 1
    is_buffer = coin()
    past = [floats(batch, key_heads, total + randint(0, 3) if is_buffer else total - tokens, length)] * 2
    past = [None, None] if phase == "prompt" and coin() else [past[0], floats(*past[0].shape)]

    attributes = {"num_heads": heads, "kv_num_heads": key_heads} | some(scale=0.2, softcap=2.0)
    is_ragged_prompt = phase == "prompt" and last.min() < total - 1
    attributes |= choice([{}, {"causal": 0}, {} if is_ragged_prompt else {"local_window_size": randint(1, 4)}])
    rotary: list[np.ndarray | None] = [None] * 3
    if coin():
        attributes |= {"do_rotary": 1} | some(rotary_interleaved=1)
        positions = None if phase == "prompt" else maybe(integers(0, POSITIONS, batch, tokens).astype(np.int64))
        rotary = [*angle_tables(choice([8, length // 2])), positions]
    sink = choice([None, None, floats(heads)])
    attributes |= choice([{}, {}, {"smooth_softmax": 1}])

    def case_of(operands: list[np.ndarray]) -> Case:
        first = [np.concatenate(operands, 2), None, None] if is_packed else operands
        inputs = [*first, *past, last, np.array(total, np.int32), *rotary, bias, sink]
        named = {(0, 0): "batch", (0, 1): "tokens", (3, 2): "past", (4, 2): "past"}
        return Case(op, inputs, attributes, [True] * 3, constants=constants, named=named)

    is_packed, bias, constants = coin(), score_bias(batch, heads, tokens, total), (6,) if is_buffer or coin() else ()
    query, key, value = (floats(batch, tokens, count * length) for count in (heads, key_heads, key_heads))
    case = case_of([query, key, value])
    if randint(0, 3):
        return case

    def rms_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        norm = Case("SimplifiedLayerNormalization", [x.reshape(-1, length), weight], {"epsilon": 0.1})
        return norm.answers()[0].reshape(x.shape)

    weights = [floats(length), floats(length)]
    expected = case_of([rms_norm(query, weights[0]), rms_norm(key, weights[1]), value]).answers()
    epsilon = choice([{"qk_norm_epsilon": 0.1}, {"q_norm_epsilon": 0.1, "k_norm_epsilon": 0.1}])
    return replace(
        case, inputs=[*case.inputs, None, None, *weights], attributes=attributes | epsilon, expected=expected
    )


def rotary_embedding(op: str) -> Case:
    (batch, tokens, heads), pairs = sizes(3), randint(1, 9)
    attributes, length = some(interleaved=1, scale=1.0), 2 * pairs
    if coin():
        attributes |= {"num_heads": heads, "rotary_embedding_dim": length}
        length += choice([0, 2, 6])
    x = choice([floats(batch, tokens, heads * length), floats(batch, heads, tokens, length)])
    positions = choice([integers(0, POSITIONS - tokens, 1), integers(0, POSITIONS, batch, tokens)]).astype(np.int64)
    if op == "MRotaryEmbedding":
        first, second = sorted(randint(0, pairs) for _ in range(2))
        attributes |= {"num_heads": heads, "mrope_section": [first, second - first, pairs - second]}
        attributes |= some(mrope_layout=1)
        positions = integers(0, POSITIONS, 3, batch, tokens).astype(np.int64)
    return Case(
        op, [x, positions, *angle_tables(pairs)], attributes, named={(0, 0): "batch", (0, x.ndim - 2): "tokens"}
    )
