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


@dataclass
class Case:
    module: nn.Module
    inputs: list[Tensor]
    # The arithmetic of one run. A case with none is measured by the bytes of its inputs and output.
    flops: int = 0
    # For a training step, what `engine.rs` needs to build the same model.
    training: dict[str, int] | None = None
    onnx_options: dict[str, Any] = field(default_factory=dict)


class Formula(nn.Module):
    """A function of the inputs, and then of some weights."""

    def __init__(self, function: Callable[..., Tensor], *weights: Tensor) -> None:
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)
        self.count = len(weights)

    def forward(self, *inputs: Tensor) -> Tensor:
        # PyTorch 2.11's compiler cannot unpack an empty `ParameterList`, nor always a full one.
        return self.function(*inputs, *[self.weights[number] for number in range(self.count)])


def noise(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).half()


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


def matmul(rows: int, depth: int, columns: int, tiny: bool) -> Case:
    if tiny:
        rows, depth, columns = (max(size // 64, 1) for size in (rows, depth, columns))
    module = Formula(functional.linear, noise(columns, depth, scale=depth**-0.5))
    return Case(module, [noise(rows, depth)], 2 * rows * depth * columns)


def conv(side: int, channels: int, filters: int, taps: int, stride: int, groups: int, tiny: bool) -> Case:
    """Channels-last on both sides, which is cuDNN's best layout. The batch dwarfs the cost of a call."""
    batch, side = (1, side // 7) if tiny else (256, side)

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        return functional.conv2d(x.permute(0, 3, 1, 2), weight, None, stride, taps // 2, 1, groups).permute(0, 2, 3, 1)

    depth = channels // groups * taps * taps
    weight = noise(filters, channels // groups, taps, taps, scale=depth**-0.5)
    flops = 2 * batch * (-(-side // stride)) ** 2 * filters * depth
    return Case(Formula(convolve, weight), [noise(batch, side, side, channels)], flops)


def attention(length: int, features: int, causal: bool, tiny: bool) -> Case:
    batch, heads, length = (1, 2, length // 64) if tiny else (2**15 // length, 16, length)
    module = Formula(partial(functional.scaled_dot_product_attention, is_causal=causal))
    flops = (2 if causal else 4) * batch * heads * length**2 * features
    inputs = [noise(batch, heads, length, features) for _ in range(3)]
    # Before this opset, a causal mask would be a constant as large as the scores.
    return Case(module, inputs, flops, onnx_options={"opset_version": 23})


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
    return Case(Transformer(blocks, width, heads, classes), inputs, training={"blocks": blocks, "heads": heads})


def exported(tiny: bool) -> dict[str, Case]:
    """What `fusegraph export` is tried on."""
    from torchvision.models.resnet import BasicBlock

    def fused(x: Tensor, residual: Tensor, bias: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        return layer_norm(functional.gelu(x + bias) + residual, gain, shift)

    rows = {0: torch.export.Dim("rows")}
    inputs, options = [torch.randn(5, 768) for _ in range(2)], {"dynamic_shapes": ((rows, rows),)}
    block = Case(Formula(fused, *(torch.randn(768) for _ in range(3))), inputs, onnx_options=options)
    return {"resnet18": resnet(BasicBlock, [2, 2, 2, 2], 1, tiny), "block": block}


# Each function takes whether the case is to be tiny.
CASES: dict[str, dict[str, Callable[[bool], Case]]] = {
    "kernels": {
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
        "matmul_4096": partial(matmul, 4096, 4096, 4096),
        "matmul_8192": partial(matmul, 8192, 8192, 8192),
        "matmul_tall": partial(matmul, 32768, 768, 3072),
        "matmul_skinny": partial(matmul, 64, 16384, 16384),
        "matrix_vector": partial(matmul, 1, 16384, 16384),
        "conv_7x7_224": partial(conv, 224, 3, 64, 7, 2, 1),
        "conv_3x3_56": partial(conv, 56, 64, 64, 3, 1, 1),
        "conv_1x1_56": partial(conv, 56, 64, 256, 1, 1, 1),
        "conv_3x3_56_strided": partial(conv, 56, 128, 128, 3, 2, 1),
        "conv_3x3_14": partial(conv, 14, 256, 256, 3, 1, 1),
        "conv_1x1_14": partial(conv, 14, 1024, 256, 1, 1, 1),
        "conv_3x3_7": partial(conv, 7, 512, 512, 3, 1, 1),
        "conv_depthwise_56": partial(conv, 56, 144, 144, 3, 1, 144),
        "attention_1024x64": partial(attention, 1024, 64, False),
        "attention_4096x128": partial(attention, 4096, 128, False),
        "attention_4096x128_causal": partial(attention, 4096, 128, True),
    },
    "models": {
        **{
            f"{model.__name__}_batch_{batch}": partial(batched, model, batch)
            for model in (resnet50, minilm, vit_b, gpt2)
            for batch in (1, 64)
        },
        "training_step": training_step,
    },
}
