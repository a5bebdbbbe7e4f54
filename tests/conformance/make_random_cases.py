#!/usr/bin/env python3
"""Write one-node models with random opsets, attributes, types and shapes, as cases for check.py.

They reach what the standard's own cases do not: old opsets, defaults, negative axes, empty tensors and named
sizes. A case is kept if ONNX Runtime and the standard's reference give the same answer.

    make_random_cases.py OUT [COUNT]
"""

from __future__ import annotations

import multiprocessing
import random
import sys
import warnings
from pathlib import Path
from random import choice, randint, sample

import numpy as np
import onnx
import onnxruntime
from check import mismatch
from make_onnx_cases import DTYPES, OPERATORS
from onnx import defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

NEWEST_OPSET = 25
NAMES = {"float": "float32", "double": "float64"}
FAR = [2**31 - 1, -(2**31), 2**63 - 1, -(2**63), 10**10, -(10**10)]
WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")


def shape(least=0, most=4):
    return [choice([0] + [1, 2, 3, 4, 5] * 4) for _ in range(randint(least, most))]


def sizes(count, most=4):
    return [randint(1, most) for _ in range(count)]


def values(dims, dtype):
    """Quarters, which add exactly and often tie."""
    whole = np.random.randint(0 if dtype[0] in "ub" else -8, 2 if dtype == "bool" else 9, dims)
    return np.asarray(whole / 4 if dtype.startswith("float") else whole).astype(dtype)


def ints(listed):
    return np.array(listed, np.int64)


def axis(rank):
    return randint(-rank, rank - 1) if rank else 0


def axes(rank):
    return [one - choice([0, rank]) for one in sample(range(rank), randint(0, rank))]


def positions(dims, size):
    return np.random.randint(-size, max(size, 1), dims)


def narrower(dims):
    """A shape that broadcasts to `dims`."""
    return [choice([1, size, size]) for size in dims[randint(0, len(dims)) :]]


def window(op):
    count, group = randint(1, 3), choice([1, 1, 2])
    taps, strides, channels = sizes(count, 3), sizes(count, 3), randint(1, 2) * group
    own = {"X": [randint(1, 2), channels, *sizes(count, 7)], "kernel_shape": taps, "strides": strides}
    own |= {"dilations": sizes(count, 2), "auto_pad": choice(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"])}
    if own["auto_pad"] == "NOTSET":
        own["pads"] = [randint(0, size - 1) for size in taps * 2]
    own |= {"group": group, "B": [2 * group], "W": [2 * group, channels // group, *taps]}
    if op == "ConvTranspose":
        own |= {"W": [channels, 2, *taps], "output_padding": [randint(0, stride - 1) for stride in strides]}
        if randint(0, 2) == 0:
            own["output_shape"] = [size * stride + randint(-1, 1) for size, stride in zip(own["X"][2:], strides)]
    return own


def resize(op):
    dims, modes = [1, 2, *sizes(2, 7)], ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"]
    scales = [1, 1] + [choice([1, 1.5, 2, 3] + [0.5, 0.625, 0.75] * (op == "Resize")) for _ in range(2)]
    target = {"scales": np.float32(scales)} if randint(0, 1) else {"sizes": ints([1, 2, *sizes(2, 9)])}
    return {
        "X": dims,
        "roi": np.float32([0, 0, choice([0, 0.25, -0.25]), 0.125, 1, 1, 0.75, choice([1, 1.25])]),
        "mode": choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": choice([*modes, "asymmetric", "tf_crop_and_resize"]),
        "nearest_mode": choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        **target,
    }


def recurrent(op):
    (steps, batch, width, hidden), direction = sizes(4), choice(["forward", "reverse", "bidirectional"])
    ways, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * hidden
    own = {"X": [steps, batch, width], "W": [ways, gates, width], "R": [ways, gates, hidden], "B": [ways, 2 * gates]}
    own |= {"initial_h": [ways, batch, hidden], "initial_c": [ways, batch, hidden], "P": [ways, 3 * hidden]}
    lengths = np.int32(sizes(batch, steps))
    return own | {"hidden_size": hidden, "direction": direction, "layout": 0, "sequence_lens": lengths}


def attention(op):
    (batch, heads, queries, keys), past, is_flat = sizes(4, 3), choice([0, 0, 2]), randint(0, 1)
    many = heads * randint(1, 2)

    def laid_out(heads, tokens):
        return [batch, tokens, heads * 4] if is_flat else [batch, heads, tokens, 4]

    if op == "RotaryEmbedding":
        turned = choice([2, 4])
        own = {"X": laid_out(heads, keys), "cos_cache": [5, turned // 2], "sin_cache": [5, turned // 2]}
        return own | {"position_ids": ints([sizes(keys)] * batch), "num_heads": heads, "rotary_embedding_dim": turned}
    own = {"Q": laid_out(many, queries), "K": laid_out(heads, keys), "V": laid_out(heads, keys)}
    own |= {"past_key": [batch, heads, past, 4], "past_value": [batch, heads, past, 4]} if past else {}
    own |= {"q_num_heads": many, "kv_num_heads": heads} if is_flat else {}
    mask = values([*narrower([batch, many]), queries, keys + past], choice(["bool", "float32"]))
    return own | {"attn_mask": mask, "qk_matmul_output_mode": randint(0, 3), "softmax_precision": 1}


def by_position(op):
    dims = shape(1)
    along, batch = axis(len(dims)), randint(0, len(dims) - 1) * (op == "GatherND")
    own = {"data": dims, "axis": along, "reduction": choice(["add", "mul", "max", "min"]), "batch_dims": batch}
    if op == "Gather":
        return own | {"indices": positions(shape(0, 2), dims[along])}
    if op.endswith("Elements"):
        covered = [randint(min(size, 1), size) for size in dims]
        return own | {"indices": positions(covered, dims[along]), "updates": covered}
    outer, end = dims[:batch] + shape(0, 2), randint(batch + 1, len(dims))
    tuples = np.stack([positions(outer, size) for size in dims[batch:end]], -1)
    return own | {"indices": tuples, "updates": outer + dims[end:]}


def einsum():
    extent = dict(zip("abcA", sizes(4))) | {"...": randint(1, 3)}
    terms = [[choice("abcA") for _ in range(randint(0, 3))] for _ in range(randint(1, 3))]
    for term in terms if randint(0, 2) == 0 else []:
        term.insert(randint(0, len(term)), "...")
    used = sorted({label for term in terms for label in term})
    output = "->" + "".join(label for label in sample(used, len(used)) if label == "..." or randint(0, 1))
    equation = ",".join(map("".join, terms)) + choice(["", output, output])
    return {"equation": equation, "Inputs": tuple([extent[label] for label in term] for term in terms)}


def operands(op, schema, dtype):
    """Inputs and attributes by name. A list for an input is the shape of random data, and a tuple is several."""
    dims = shape(1)
    rank, along, first = len(dims), axis(len(dims)), schema.inputs[0].name
    own = {one.name: narrower(dims) for one in schema.inputs} | {first: dims, "axis": along}
    picked, (m, k, n), channels = axes(rank), shape(3, 3), [dims[1] if rank > 1 else 1]
    match op:
        case _ if op in WINDOWS:
            return window(op)
        case "Resize" | "Upsample":
            return resize(op)
        case "RNN" | "GRU" | "LSTM":
            return recurrent(op)
        case "Attention" | "RotaryEmbedding":
            return attention(op)
        case _ if op.startswith(("Gather", "Scatter")):
            return by_position(op)
        case "Einsum":
            return einsum()
        case _ if op.startswith("Reduce") or op == "MeanVarianceNormalization":
            return {first: dims, "axes": ints(picked)}
        case "BatchNormalization" | "InstanceNormalization" | "GroupNormalization":
            own |= {one.name: np.abs(values(channels, dtype)) for one in schema.inputs[1:]}
            return own | {"num_groups": choice([1, *channels]), "spatial": 1, "training_mode": 0}
        case "Squeeze":
            return {first: dims, "axes": ints([one for one in picked if dims[one] == 1])}
        case "Unsqueeze":
            return {first: dims, "axes": ints(sample(range(-rank - 2, 0), 2)) + choice([0, rank + 2])}
        case "Slice":
            starts, ends = (ints([choice([*range(-6, 7), *FAR]) for _ in picked]) for _ in range(2))
            steps = ints([choice([1, 1, 2, -1, -2, 7, FAR[2]]) for _ in picked])
            return {first: dims, "starts": starts, "ends": ends, "axes": ints(picked), "steps": steps}
        case "Pad":
            pads, mode = ints([randint(-1, 3) for _ in dims * 2]), choice(["constant", "reflect", "edge", "wrap"])
            return {first: dims, "pads": pads, "mode": mode, "constant_value": []}
        case "Split":
            cut = randint(0, dims[along])
            return own | {"split": ints([cut, dims[along] - cut]), "num_outputs": 2}
        case "Concat":
            return own | {first: tuple([*dims[:along], size, *dims[along:][1:]] for size in shape(1, 3))}
        case "Max" | "Min" | "Sum" | "Mean":
            return {first: (dims, *(narrower(dims) for _ in shape(0, 2)))}
        case "Reshape":
            return {first: dims, "shape": ints(choice([[-1], [0, -1], [-1, dims[-1]], dims[::-1], [1, *dims]]))}
        case "Expand":
            return {first: narrower(dims), "shape": ints(narrower(dims))}
        case "ConstantOfShape":
            return {first: ints(shape()), "value": numpy_helper.from_array(values([1], choice(DTYPES)))}
        case "Gemm":
            a, b = randint(0, 1), randint(0, 1)
            return {"A": [m, k][:: 1 - 2 * a], "B": [k, n][:: 1 - 2 * b], "C": narrower([m, n]), "transA": a, "transB": b}
        case "MatMul":
            return {"A": choice([[k], [*narrower(dims), m, k]]), "B": choice([[k], [*narrower(dims), k, n]])}
        case "DepthToSpace" | "SpaceToDepth":
            return {first: [m, 4 * k, 2 * n, 4], "blocksize": 2, "mode": choice(["DCR", "CRD"])}
        case "OneHot":
            return own | {first: positions(dims, 5), "depth": ints(4), "values": np.float32([2, 7])}
        case "Range":
            return {name: values([], dtype) for name in ("start", "limit", "delta")}
        case "Div" | "Mod":
            return own | {"B": np.where((divisor := values(own["B"], dtype)) == 0, divisor + 3, divisor)}
        case "Cast":
            return {first: np.abs(values(dims, dtype)), "to": helper.np_dtype_to_tensor_dtype(np.dtype(choice(DTYPES)))}
    own |= {"perm": sample(range(rank), rank), "repeats": ints(shape(rank, rank)), "size": choice([1, 3, 5])}
    own |= {"K": ints([randint(0, dims[along])]), "k": ints(randint(-2, 2)), "p": randint(1, 2), "sorted": 1}
    own |= {"start": randint(-5, 5), "end": randint(-5, 5), "direction": choice(["LEFT", "RIGHT"]), "stash_type": 1}
    own |= {"axis": ints(along)} if op == "CumSum" else {}
    return own | {"min": values([], dtype), "max": values([], dtype), "ratio": None, "training_mode": None}


def attribute_value(attribute, given):
    if given is None:
        return {"INT": randint(0, 1), "FLOAT": choice([0.25, 0.5, 2.0])}.get(attribute.type.name)
    given = given.tolist() if isinstance(given, np.ndarray) else given
    return float(given) if attribute.type.name == "FLOAT" else given


def model_of(op):
    """A model of one node, which need not be valid, and its inputs."""
    opset = choice([version for version in range(7, NEWEST_OPSET + 1) if defs.has(op, version)])
    schema = defs.get_schema(op, opset)
    types = {}
    for constraint in schema.type_constraints:
        listed = [NAMES.get(name[7:-1], name[7:-1]) for name in constraint.allowed_type_strs]
        listed = [name for name in listed if name in DTYPES]
        types[constraint.type_param_str] = "float32" if "float32" in listed and randint(0, 2) else choice(listed)
    own = operands(op, schema, types.get(schema.inputs[0].type_str, "float32"))

    node, feeds, weights = helper.make_node(op, [], []), {}, []
    for formal in schema.inputs:
        given = own.get(formal.name)
        if given is None or (formal.option.name == "Optional" and randint(0, 3) == 0):
            node.input.append("")
        elif isinstance(given, np.ndarray):
            node.input.append(formal.name)
            weights.append(numpy_helper.from_array(given, formal.name))
        else:
            for number, dims in enumerate(given if isinstance(given, tuple) else [given]):
                node.input.append(f"{formal.name}{number}")
                feeds[node.input[-1]] = values(dims, types.get(formal.type_str, "int64"))
    while node.input and not node.input[-1]:
        node.input.pop()
    for name, attribute in sorted(schema.attributes.items()):
        value = attribute_value(attribute, own.get(name))
        if value is not None and (attribute.required or randint(0, 4)):
            node.attribute.append(helper.make_attribute(name, value, attr_type=int(attribute.type)))
    count = {"Split": 2, "BatchNormalization": 1}.get(op) or randint(max(schema.min_output, 1), len(schema.outputs))
    node.output.extend(f"y{number}" for number in range(count))

    inputs, is_named = [], randint(0, 1)
    for name, value in feeds.items():
        dims = [f"n{size}" if is_named and size != 1 else size for size in value.shape]
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), dims))
    graph = helper.make_graph([node], op, inputs, [onnx.ValueInfoProto(name=name) for name in node.output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def answers(model, feeds):
    """What ONNX Runtime and the reference give, or None for one that fails."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for load in (lambda: onnxruntime.InferenceSession(model.SerializeToString(), options), lambda: ReferenceEvaluator(model)):
        try:
            yield {port.name: np.asarray(value) for port, value in zip(model.graph.output, load().run(None, feeds))}
        except Exception:  # noqa: BLE001
            yield None


def write_case(out, op, seed):
    random.seed(seed)
    np.random.seed(seed)
    model, feeds = model_of(op)
    first, second = answers(model, feeds)
    if first and second and not any(name not in second or mismatch(second[name], first[name]) for name in first):
        folder = out / f"{op}-{seed}"
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / "model.onnx")
        np.savez(folder / "input.npz", **feeds)
        np.savez(folder / "expected.npz", **first)


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    out, count = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 6000
    import onnx.reference.ops  # noqa: F401  (once, and not in each process)

    # Those with more attributes have more to get wrong.
    ops = sorted(OPERATORS - {"Constant", "If"})
    ops = [op for op in ops if defs.has(op, NEWEST_OPSET) for _ in range(1 + len(defs.get_schema(op).attributes))]
    for seed in range(count):
        # Some invalid models crash the runtime.
        process = multiprocessing.get_context("fork").Process(target=write_case, args=(out, ops[seed % len(ops)], seed))
        process.start()
        process.join()
    print(f"kept {len(list(out.iterdir()))} of {count} cases")


if __name__ == "__main__":
    main()
