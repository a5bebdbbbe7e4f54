#!/usr/bin/env python3
"""Write a GGUF file with random blocks of each type that fusegraph reads, and the values that the gguf package gives them.

make_gguf_cases.py OUT
"""

from __future__ import annotations

import sys
from pathlib import Path

import gguf
import numpy as np

# Each quantised type, and where its blocks hold 16-bit floats, which must be finite.
HALVES = {"Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
ROWS, COLUMNS = 70, 512


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    out, random = Path(sys.argv[1]), np.random.default_rng(0)
    out.mkdir(parents=True, exist_ok=True)
    file, expected = gguf.GGUFWriter(out / "types.gguf", "none"), {}
    for name in ("F32", "F16", "BF16", *HALVES):
        kind = gguf.GGMLQuantizationType[name]
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        if name in HALVES:
            blocks = random.integers(0, 256, (ROWS * COLUMNS // elements, size), np.uint8)
            for at in HALVES[name]:
                blocks[:, at : at + 2] = random.standard_normal((len(blocks), 1)).astype(np.float16).view(np.uint8)
            data = blocks.reshape(ROWS, -1)
        else:
            data = gguf.quantize(random.standard_normal((ROWS, COLUMNS), np.float32), kind)
        file.add_tensor(name, data, raw_dtype=kind)
        expected[name] = gguf.dequantize(data, kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    np.savez(out / "expected.npz", allow_pickle=False, **expected)


if __name__ == "__main__":
    main()
