"""What is raced: each case is a PyTorch module, with random weights and inputs, at its real size or a tiny one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TOKENS = 128
# What each precision stores.
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "f32": torch.float32}


@dataclass
class Case:
    module: nn.Module
    inputs: list[Tensor]
    # The arithmetic of one run. A case with none is measured by the bytes of its inputs and output.
    flops: int = 0
    precision: str = "f16"
    # Whether `torch.compile` has anything to fuse. For a lone product it calls the same library as eager mode.
    is_fusible: bool = True
    # For a training step, what `engine.rs` needs to build the same model.
    training: dict[str, int] | None = None
    onnx_options: dict[str, Any] = field(default_factory=dict)
    # The bits that fusegraph stores each weight in. PyTorch keeps them in the precision.
    bits: int | None = None


class Formula(nn.Module):
    """A function of the inputs, and then of some weights."""

    def __init__(self, function: Callable[..., Tensor], *weights: Tensor) -> None:
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)
        self.count = len(weights)

    def forward(self, *inputs: Tensor) -> Tensor:
        # PyTorch 2.11's compiler cannot unpack an empty `ParameterList`, nor always a full one.
        return self.function(*inputs, *[self.weights[number] for number in range(self.count)])


def noise(*shape: int, scale: float = 1.0, precision: str = "f16") -> Tensor:
    return (torch.randn(shape) * scale).to(DTYPES[precision])


def idle(_: bool) -> Case:
    """Next to no work, so its time is what a call costs each engine."""
    return Case(Formula(torch.neg), [noise(8)])


def streaming(function: Callable[..., Tensor], tensors: int, vectors: int, width: int, tiny: bool) -> Case:
    """A function of f16 matrices of 256 MiB, several times any L2 cache, and of vectors along their rows."""
    rows = 3 if tiny else 2**27 // width
    return Case(
        Formula(function, *(noise(width) for _ in range(vectors))), [noise(rows, width) for _ in range(tensors)]
    )


def gated(x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
    gate = torch.sigmoid(x * 1.5 + bias)
    return torch.relu(gate * y + (1 - gate) * torch.tanh(x - y))


def layer_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, gain.shape, gain, shift)


def shrunk(size: int, tiny: bool) -> int:
    """In a dry run, about a 64th, and aligned if it was."""
    return -(-size // 512) * 8 + size % 8 if tiny and size > 8 else size


def matmul(rows: int, columns: int, depth: int, tiny: bool, precision: str = "f16") -> Case:
    rows, columns, depth = (shrunk(size, tiny) for size in (rows, columns, depth))
    module = Formula(functional.linear, noise(columns, depth, scale=depth**-0.5, precision=precision))
    return Case(module, [noise(rows, depth, precision=precision)], 2 * rows * columns * depth, precision, False)


def quantized_matmul(rows: int, bits: int, tiny: bool) -> Case:
    """By a matrix of 16,384 squared, whose weights lose nothing in so many bits."""
    size, least = 256 if tiny else 16384, -8 if bits == 4 else -127
    codes = torch.randint(least + 1, -least, (size, size), dtype=torch.int8)
    codes[:, ::32] = least
    module = Formula(functional.linear, codes.half() * 2.0 ** -(bits + 5))
    return Case(module, [noise(rows, size)], 2 * rows * size * size, is_fusible=False, bits=bits)


def with_epilogue(epilogue: Callable[..., Tensor], residuals: int, product: Callable[[bool], Case], tiny: bool) -> Case:
    """A product, a bias along its last axis, and a function of that and of residuals of the same shape."""
    case = product(tiny)
    assert isinstance(case.module, Formula)
    multiply, weight = case.module.function, case.module.weights[0].data
    shape = multiply(case.inputs[0].to("meta"), weight.to("meta"), None).shape

    def fused(x: Tensor, *others: Tensor) -> Tensor:
        return epilogue(multiply(x, others[-2], others[-1]), *others[:-2])

    inputs = case.inputs + [noise(*shape) for _ in range(residuals)]
    return Case(Formula(fused, weight, noise(shape[-1])), inputs, case.flops)


def conv(
    side: int, channels: int, filters: int, taps: int, stride: int, groups: int, tiny: bool, precision: str = "f16"
) -> Case:
    """Channels-last on both sides, which is cuDNN's best layout. The batch dwarfs the cost of a call."""
    batch, side = (1, side // 7) if tiny else (256, side)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, stride, taps // 2, 1, groups).permute(0, 2, 3, 1)

    depth = channels // groups * taps * taps
    weight = noise(filters, channels // groups, taps, taps, scale=depth**-0.5, precision=precision)
    flops = 2 * batch * (-(-side // stride)) ** 2 * filters * depth
    inputs = [noise(batch, side, side, channels, precision=precision)]
    # Before this opset, Conv has no bf16.
    return Case(Formula(convolve, weight), inputs, flops, precision, False, onnx_options={"opset_version": 22})


def attention(length: int, features: int, causal: bool, tiny: bool, precision: str = "f16") -> Case:
    batch, heads, length = (1, 2, length // 64) if tiny else (2**15 // length, 16, length)
    module = Formula(partial(functional.scaled_dot_product_attention, is_causal=causal))
    flops = (2 if causal else 4) * batch * heads * length**2 * features
    inputs = [noise(batch, heads, length, features, precision=precision) for _ in range(3)]
    # Before this opset, a causal mask would be a constant as large as the scores.
    return Case(module, inputs, flops, precision, False, onnx_options={"opset_version": 23})


class Halved(nn.Module):
    """A model that takes `f32` images or token ids, and gives its first output in `f16`, in every engine."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            x = x.to(next(self.parameters()).dtype)
        y = self.model(x)
        return (y if isinstance(y, Tensor) else y[0]).half()


def resnet50(batch: int, tiny: bool) -> Case:
    from torchvision.models.resnet import Bottleneck

    return resnet(Bottleneck, [3, 4, 6, 3], batch, tiny)


def resnet(block: type[nn.Module], depths: list[int], batch: int, tiny: bool) -> Case:
    from torchvision.models import ResNet

    model, side = ResNet(block, [1, 1, 1, 1] if tiny else depths), 32 if tiny else 224
    # Statistics from one batch keep an untrained net's activations near 1, and within f16.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model(torch.randn(8, 3, side, side))
    return Case(Halved(model), [torch.randn(batch, 3, side, side)])


def encoder_sizes(tiny: bool, **sizes: int) -> dict[str, int]:
    return (
        {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
        if tiny
        else sizes
    )


def minilm(batch: int, tiny: bool) -> Case:
    from transformers import BertConfig, BertModel

    config = BertConfig.from_dict(encoder_sizes(tiny, num_hidden_layers=6, hidden_size=384, intermediate_size=1536))
    tokens = torch.randint(config.vocab_size, (batch, 8 if tiny else TOKENS))
    return Case(Halved(BertModel(config, add_pooling_layer=False)), [tokens])


def vit_b(batch: int, tiny: bool) -> Case:
    from transformers import ViTConfig, ViTForImageClassification

    side = 32 if tiny else 224
    config = ViTConfig.from_dict(encoder_sizes(tiny) | {"image_size": side, "num_labels": 1000})
    return Case(Halved(ViTForImageClassification(config)), [torch.randn(batch, 3, side, side)])


def gpt2(batch: int, tiny: bool) -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 101} if tiny else {}
    config = GPT2Config.from_dict(sizes | {"use_cache": False})
    return Case(Halved(GPT2LMHeadModel(config)), [torch.randint(config.vocab_size, (batch, 8 if tiny else TOKENS))])


def batched(model: Callable[[int, bool], Case], batch: int, tiny: bool) -> Case:
    return model(min(batch, 2) if tiny else batch, tiny)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm0, self.norm1 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        normed, layers = self.norm0(x), (self.query, self.key, self.value)
        q, k, v = (layer(normed).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in layers)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.narrow(functional.gelu(self.widen(self.norm1(x))))


class Transformer(nn.Module):
    """Causal blocks and a classifier, up to the loss."""

    def __init__(self, blocks: int, width: int, heads: int, classes: int) -> None:
        super().__init__()
        self.blocks, self.head = nn.Sequential(*(Block(width, heads) for _ in range(blocks))), nn.Linear(width, classes)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.head(self.blocks(x)).flatten(0, 1), labels.flatten())


def training_step(tiny: bool) -> Case:
    batch, tokens, blocks, width, heads, classes = (2, 8, 1, 32, 2, 16) if tiny else (32, 256, 6, 512, 8, 1024)
    inputs = [torch.randn(batch, tokens, width), torch.randint(classes, (batch, tokens))]
    model = Transformer(blocks, width, heads, classes)
    return Case(model, inputs, precision="bf16", training={"blocks": blocks, "heads": heads})


class DecoderLayer(nn.Module):
    """Llama's, for one token that attends to cached keys and values."""

    def __init__(self, width: int, hidden: int, cached_heads: int) -> None:
        super().__init__()
        self.norm0, self.norm1 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.project, self.mix = nn.Linear(width, width + 128 * cached_heads, False), nn.Linear(width, width, False)
        self.widen, self.narrow = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        query = self.project(self.norm0(x))[..., : x.shape[-1]].unflatten(2, (-1, 64)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        gate, up = self.widen(self.norm1(x)).chunk(2, -1)
        return x + self.narrow(functional.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, layers: int, vocabulary: int, width: int, hidden: int, cached_heads: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(width, hidden, cached_heads) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width, 1e-5), nn.Linear(width, vocabulary, False)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers):
            x = layer(x, keys[number], values[number])
        return self.head(self.norm(x))


def llama_1b_decode(tiny: bool) -> Case:
    """One token after 1,024, in the shape of Llama 3.2 1B, which reads 2.5 GB. It does not turn or append the new key."""
    layers, vocabulary, width, hidden, heads, length = (1, 96, 128, 96, 1, 256) if tiny else (16, 128256, 2048, 8192, 8, 1024)
    shapes = [(1, 1, width), *[(layers, 1, heads, length, 64)] * 2]
    inputs, model = [noise(*shape, precision="bf16") for shape in shapes], Decoder(layers, vocabulary, width, hidden, heads)
    return Case(model.bfloat16(), inputs, precision="bf16", onnx_options={"opset_version": 23})


def resnet18(tiny: bool) -> Case:
    from torchvision.models.resnet import BasicBlock

    return resnet(BasicBlock, [2, 2, 2, 2], 1, tiny)


def residual_norm(_: bool) -> Case:
    """One fused kernel, with a named number of rows."""

    def fused(x: Tensor, residual: Tensor, bias: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return layer_norm(functional.gelu(x + bias) + residual, gain, shift)

    rows = {0: torch.export.Dim("rows")}
    inputs, options = [torch.randn(5, 768) for _ in range(2)], {"dynamic_shapes": ((rows, rows),)}
    return Case(Formula(fused, *(torch.randn(768) for _ in range(3))), inputs, onnx_options=options)


# M, N and K, of a matmul by constant weights. Every fifth is in the sample that the stage `tiles` takes first.
SHAPES = [
    # Squares, and sizes that fill no tile or are not aligned.
    *[(size, size, size) for size in (4096, 256, 512, 768, 1536, 1024, 2048, 3072, 6144, 8192, 1000, 2056)],
    (1023, 1023, 1023),
    # The layers of BERT-base, GPT-2 and ViT-B.
    *[(m, n, k) for m in (128, 1024, 8192) for n, k in ((768, 768), (2304, 768), (3072, 768), (768, 3072))],
    (12608, 3072, 768),
    (12608, 768, 3072),
    (1024, 50257, 768),
    # MiniLM's.
    *[(m, n, k) for m in (128, 8192) for n, k in ((384, 384), (1536, 384), (384, 1536))],
    # Those of a decoder of 8 billion parameters, from a small batch to a long prompt.
    *[(m, n, k) for m in (16, 128, 512, 2048) for n, k in ((4096, 4096), (14336, 4096), (4096, 14336))],
    # ResNet-50's 1 x 1 convs at batch 64 and 1, and its classifier.
    *[(200704, 256, 64), (200704, 64, 256), (50176, 512, 128), (12544, 1024, 256), (12544, 256, 1024)],
    *[(3136, 2048, 512), (3136, 256, 64), (196, 1024, 256), (49, 512, 2048), (64, 1000, 2048)],
    # A long K, as in the gradient of a weight.
    *[(512, 512, 50176), (256, 256, 16384), (768, 768, 8192), (64, 64, 65536)],
]

# Each function takes whether the case is to be tiny. Within a stage, the most valuable come first.
CASES: dict[str, dict[str, Callable[[bool], Case]]] = {
    "models": {
        "training_step": training_step,
        "llama_1b_decode": llama_1b_decode,
        **{
            f"{model.__name__}_batch_{batch}": partial(batched, model, batch)
            for model in (resnet50, minilm, vit_b, gpt2)
            for batch in (1, 64)
        },
    },
    "kernels": {
        "matmul_4096": partial(matmul, 4096, 4096, 4096),
        "matmul_4096_bf16": partial(matmul, 4096, 4096, 4096, precision="bf16"),
        "matmul_4096_tf32": partial(matmul, 4096, 4096, 4096, precision="tf32"),
        "attention_1024x64": partial(attention, 1024, 64, False),
        "attention_4096x128": partial(attention, 4096, 128, False),
        "attention_4096x128_bf16": partial(attention, 4096, 128, False, precision="bf16"),
        "attention_4096x128_causal": partial(attention, 4096, 128, True),
        "conv_7x7_224": partial(conv, 224, 3, 64, 7, 2, 1),
        "conv_3x3_56": partial(conv, 56, 64, 64, 3, 1, 1),
        "conv_1x1_56": partial(conv, 56, 64, 256, 1, 1, 1),
        "conv_3x3_56_strided": partial(conv, 56, 128, 128, 3, 2, 1),
        "conv_3x3_14": partial(conv, 14, 256, 256, 3, 1, 1),
        "conv_3x3_14_bf16": partial(conv, 14, 256, 256, 3, 1, 1, precision="bf16"),
        "conv_3x3_14_tf32": partial(conv, 14, 256, 256, 3, 1, 1, precision="tf32"),
        "conv_1x1_14": partial(conv, 14, 1024, 256, 1, 1, 1),
        "conv_3x3_7": partial(conv, 7, 512, 512, 3, 1, 1),
        "matmul_bias_gelu": partial(with_epilogue, functional.gelu, 0, partial(matmul, 8192, 3072, 768)),
        "matmul_bias_residual": partial(with_epilogue, torch.add, 1, partial(matmul, 8192, 768, 3072)),
        "matmul_bias_gate": partial(
            with_epilogue, lambda x, up: functional.silu(x) * up, 1, partial(matmul, 2048, 14336, 4096)
        ),
        "conv_3x3_bias_relu": partial(with_epilogue, torch.relu, 0, partial(conv, 28, 128, 128, 3, 1, 1)),
        "conv_1x1_bias_residual_relu": partial(
            with_epilogue, lambda x, skip: torch.relu(x + skip), 1, partial(conv, 14, 256, 1024, 1, 1, 1)
        ),
        "matmul_1024": partial(matmul, 1024, 1024, 1024),
        "matmul_2048": partial(matmul, 2048, 2048, 2048),
        "matmul_2048_bf16": partial(matmul, 2048, 2048, 2048, precision="bf16"),
        "matmul_2048_tf32": partial(matmul, 2048, 2048, 2048, precision="tf32"),
        "matmul_one_wave": partial(matmul, 512, 4096, 4096),
        "matmul_8192": partial(matmul, 8192, 8192, 8192),
        "matmul_tall": partial(matmul, 32768, 3072, 768),
        "matmul_skinny": partial(matmul, 64, 16384, 16384),
        "matrix_vector": partial(matmul, 1, 16384, 16384),
        **{f"int{bits}_{rows}_rows": partial(quantized_matmul, rows, bits) for bits in (4, 8) for rows in (1, 512)},
        "conv_depthwise_56": partial(conv, 56, 144, 144, 3, 1, 144),
        "idle": idle,
        "copy": partial(streaming, torch.clone, 1, 0, 4096),
        "transpose": partial(streaming, lambda x: x.t().contiguous(), 1, 0, 4096),
        "bias_gelu": partial(streaming, lambda x, bias: functional.gelu(x + bias), 1, 1, 4096),
        "gated": partial(streaming, gated, 2, 1, 1024),
        "softmax_1024": partial(streaming, lambda x: x.softmax(-1), 1, 0, 1024),
        "softmax_32768": partial(streaming, lambda x: x.softmax(-1), 1, 0, 32768),
        "layer_norm_768": partial(streaming, layer_norm, 1, 2, 768),
        "layer_norm_4096": partial(streaming, layer_norm, 1, 2, 4096),
        "column_sum": partial(streaming, lambda x: x.sum(0), 1, 0, 1024),
    },
    "shapes": {f"{m}x{n}x{k}": partial(matmul, m, n, k) for m, n, k in SHAPES},
    # The reference back end checks these on the CPU, so they are small on a GPU too.
    "targets": {
        **{f"matmul_{precision}": partial(matmul, 520, 392, 328, precision=precision) for precision in DTYPES},
        "matmul_long_k": partial(matmul, 64, 64, 8192),
        "attention": lambda _: attention(64 * 200, 64, True, True),
        "resnet18": resnet18,
        "minilm": partial(minilm, 1),
    },
    "exports": {"resnet18": resnet18, "block": residual_norm},
}
