#!/usr/bin/env python3
"""Write the fuzzers' first inputs to fuzz/corpus/. It needs the Python package onnx.

    make_seeds.py FUSEGRAPH CASES...

FUSEGRAPH is the command, which turns models into saved programs. CASES are folders of models, as the scripts
in tests/conformance/ write them.
"""

from __future__ import annotations

import hashlib
import io
import json
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

HERE = Path(__file__).resolve().parent
LARGEST = 8000

# What models of one node lack: shape arithmetic, subgraphs and functions.
WHOLE_MODELS = [
    """<ir_version: 10, opset_import: ["" : 18]>
    sizes (float[n, 2, h, 4] x) => (y, z) <int64[1] one = {1}, int64[1] two = {2}, int64[1] rest = {-1},
        int64 last = {2}, int64 step = {1}, float half = {0.5}, float[4] scales = {1, 1, 1.5, 2}> {
        shape = Shape(x)  height = Gather(shape, two)  less = Sub(height, one)  part = Div(less, two)
        cut = Slice(x, part, less, two)  odd = Mod(height, two)  is_odd = Equal(odd, one)  end = Where(is_odd, less, part)
        real = Cast<to = 1>(end)  scaled = Mul(real, half)  up = Ceil(scaled)  count = Cast<to = 7>(up)
        target = Concat<axis = 0>(count, one)  filled = ConstantOfShape(target)  flat = Reshape(cut, rest)
        y = Expand(flat, target)  top = Gather(shape, last)  range = Range(step, top, step)  z = Resize(x, , scales)
    }""",
    """<ir_version: 10, opset_import: ["" : 18, "own" : 1]>
    calls (float[n, 3] x) => (y) <bool yes = {1}> {
        y = If(yes) <then_branch = a () => (t) { t = own.Twice<slope = 0.5>(x) }, else_branch = b () => (e) { e = Neg(x) }>
    }
    <domain: "own", opset_import: ["" : 18, "own" : 1]>
    Twice <slope> (a) => (c) { b = own.Once<slope: float = @slope>(a)  c = own.Once(b) }
    <domain: "own", opset_import: ["" : 18]>
    Once <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
]


def write(target: str, seed: bytes) -> None:
    folder = HERE / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


def models(folders: list[str]) -> Iterator[onnx.ModelProto]:
    yield from map(onnx.parser.parse_model, WHOLE_MODELS)
    external = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 18]> g () => (y) { y = Relu(w) }')
    weight = external.graph.initializer.add(name="w", data_type=1, dims=[2, 3], data_location=1)
    for key, value in (("location", "data"), ("offset", "8"), ("length", "24")):
        weight.external_data.add(key=key, value=value)
    yield external
    for path in sorted(path for folder in folders for path in Path(folder).rglob("model.onnx")):
        model = onnx.load(path)
        # Axes, scales and shapes that are inputs become constants, as a model does not load without them.
        for name, value in np.load(path.with_name("input.npz")).items():
            if value.ndim < 2 and name != model.graph.input[0].name:
                model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        # Changes to what the importer does not read would be wasted.
        for output in model.graph.output:
            output.ClearField("type")
        model.ClearField("producer_name")
        model.graph.ClearField("name")
        if model.ByteSize() < LARGEST:
            yield model


def unframed(file: bytes) -> bytes:
    """A saved program as its target takes one, with its CUDA code, which is never run, cut short."""
    end = 32 + int.from_bytes(file[20:28], "little")
    index, old, data = json.loads(file[32:end]), file[-(-end // 64) * 64 : -4], b""
    offsets = [tensor["offset"] for tensor in index["tensors"]] + [len(old)]
    units = [unit for plan in index["cuda"] for code in plan["code"] for unit in code["units"]]
    for place, tensor in enumerate(index["tensors"]):
        contents = old[offsets[place] : offsets[place + 1]]
        if any(place in (unit["cubin"], unit["ptx"]) for unit in units):
            tensor["shape"], contents = [64], contents[:64]
        tensor["offset"], data = len(data), data + contents
    return json.dumps(index, separators=(",", ":")).encode() + b"\0" + data


def tensor_files() -> Iterator[bytes]:
    """Each starts with the byte by which the target knows its format."""
    for dtype, name in (("|b1", "BOOL"), (">i2", "I16"), ("<f2", "F16"), ("<f4", "F32"), ("<u8", "U64")):
        for array in (np.ones((), dtype), np.ones((0, 2), dtype), np.arange(6).astype(dtype).reshape(2, 3).T):
            for version in ((1, 0), (2, 0)):
                np.lib.format.write_array(file := io.BytesIO(), array, version)
                yield b"\0" + file.getvalue()
            for save in (np.savez, np.savez_compressed):
                save(file := io.BytesIO(), a=array, b=array)
                yield b"\1" + file.getvalue()
            entry = {"dtype": name, "shape": array.shape, "data_offsets": [0, array.nbytes]}
            header = json.dumps({"__metadata__": {"format": "pt"}, "a": entry}).encode()
            yield b"\3" + len(header).to_bytes(8, "little") + header + array.tobytes()
            yield b"\4" + header + bytes(array.nbytes)
    yield b'\2{"metadata": {"total_size": 1}, "weight_map": {"a": "shard.safetensors"}}'


def gguf_files() -> Iterator[bytes]:
    """Each has an alignment, a list of texts, and one tensor of 256 elements, of each type in turn."""

    def text(value: bytes) -> bytes:
        return struct.pack("<Q", len(value)) + value

    keys = text(b"general.alignment") + struct.pack("<II", 4, 1) + text(b"a") + struct.pack("<IIQ", 9, 8, 1) + text(b"b")
    for kind in (0, 1, 2, 3, 6, 8, 12, 13, 14, 30):
        entry = text(b"w") + struct.pack("<IQQIQ", 2, 256, 1, kind, 0)
        yield b"GGUF" + struct.pack("<IQQ", 3, 1, 2) + keys + entry + bytes(range(256)) * 4


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for seed in tensor_files():
        write("tensors", seed)
    for seed in gguf_files():
        write("gguf", seed)
    write("saved", unframed((HERE.parent / "tests/saved/version-1.fgp").read_bytes()))
    with tempfile.TemporaryDirectory() as scratch:
        source, saved = Path(scratch, "model.onnx"), Path(scratch, "model.fgp")
        for number, model in enumerate(models(sys.argv[2:])):
            write("onnx", model.SerializeToString())
            if number < len(WHOLE_MODELS) or number % 5 == 0:
                source.write_bytes(model.SerializeToString())
                command = [sys.argv[1], "compile", str(source), "--device", "cpu", "--output", str(saved)]
                if subprocess.run(command, capture_output=True, check=False).returncode == 0:
                    write("saved", unframed(saved.read_bytes()))
        write("saved", saved.read_bytes())


if __name__ == "__main__":
    main()
