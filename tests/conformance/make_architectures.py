#!/usr/bin/env python3
"""Export forty architectures with random weights, to see whether speed carries over from the usual models.

Kernels have been profiled on the first twenty, which are written by default. The others are held out: none has been
profiled, and they are written only when named.

    make_architectures.py OUT [NAME ...]
"""

from __future__ import annotations

from collections.abc import Callable

import timm
import torch
import torchvision
import transformers
from make_models import First, Maker, calibrated, export, main, noise, photo
from torch import Tensor, nn


class Logits(nn.Module):
    """A torchvision segmentation model without its dictionary."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = torchvision.models.get_model(name, weights_backbone=None)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)["out"]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class UNet(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = nn.Sequential(*conv_block(inputs, width), *conv_block(width, width))
        self.inner = None
        if depth:
            up = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), UNet(width, 2 * width, depth - 1), up)
            self.up = nn.Sequential(*conv_block(2 * width, width), *conv_block(width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.inner(x)], 1)) if self.inner else x


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, mode: str = "zeros") -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode=mode)


def conv_block(inputs: int, outputs: int) -> list[nn.Module]:
    return [conv(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU()]


def edsr() -> nn.Module:
    body = [Residual(conv(64, 64), nn.ReLU(), conv(64, 64)) for _ in range(8)]
    return nn.Sequential(conv(3, 64), Residual(*body), conv(64, 256), nn.PixelShuffle(2), conv(64, 3))


def fsrcnn() -> nn.Module:
    sizes = [(1, 56, 5), (56, 12, 1), *[(12, 12, 3)] * 4, (12, 56, 1)]
    layers = [layer for size in sizes for layer in (conv(*size), nn.PReLU(size[1]))]
    return nn.Sequential(*layers, nn.ConvTranspose2d(56, 1, 9, 3, 4, 2))


def espcn() -> nn.Module:
    return nn.Sequential(conv(1, 64, 5), nn.Tanh(), conv(64, 32), nn.Tanh(), conv(32, 9), nn.PixelShuffle(3))


def dcgan() -> nn.Module:
    layers: list[nn.Module] = [nn.ConvTranspose2d(100, 512, 4)]
    for inputs, outputs in [(512, 256), (256, 128), (128, 64), (64, 3)]:
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def style_transfer() -> nn.Module:
    def block(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
        return [conv(inputs, outputs, size, stride, "reflect"), nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]

    down = [*block(3, 32, 9), *block(32, 64, 3, 2), *block(64, 128, 3, 2)]
    body = [Residual(*block(128, 128), *block(128, 128)[:2]) for _ in range(5)]
    up = [nn.Upsample(scale_factor=2), *block(128, 64), nn.Upsample(scale_factor=2), *block(64, 32)]
    return nn.Sequential(*down, *body, *up, conv(32, 3, 9, mode="reflect"))


def diffusion_decoder() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.GroupNorm(32, inputs), nn.SiLU(), conv(inputs, outputs)]

    layers = [conv(4, 256)]
    for width in (256, 128):
        layers += [Residual(*block(width, width), *block(width, width)) for _ in range(2)]
        layers += [nn.Upsample(scale_factor=2), conv(width, width // 2)]
    return nn.Sequential(*layers, *block(64, 3))


def melgan() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv1d(80, 256, 7, padding=3, padding_mode="reflect")]
    for width, stride in [(128, 8), (64, 8), (32, 2), (16, 2)]:
        layers += [nn.LeakyReLU(0.2), nn.ConvTranspose1d(2 * width, width, 2 * stride, stride, stride // 2)]
        for gap in (1, 3, 9):
            wide = nn.Conv1d(width, width, 3, padding=gap, dilation=gap, padding_mode="reflect")
            layers.append(Residual(nn.LeakyReLU(0.2), wide, nn.LeakyReLU(0.2), nn.Conv1d(width, width, 1)))
    return nn.Sequential(*layers, nn.Conv1d(16, 1, 7, padding=3), nn.Tanh())


def net(make: Callable[[], nn.Module], *shape: int) -> Maker:
    def write(path):
        x = photo(shape[2]) if shape[:2] == (1, 3) and len(shape) == 4 else noise(*shape)
        return export(calibrated(make(), 2, *shape[1:]), {"x": x}, path, dynamo=False)

    return write


def classifier(name: str, side: int = 224) -> Maker:
    return net(lambda: timm.create_model(name), 1, 3, side, side)


def hugging_face(kind: str, name: str, *shape: int, **sizes: object) -> Maker:
    def write(path):
        model = getattr(transformers, kind)
        x = abs(noise(*shape) * 1000).astype("int64") if name == "input_ids" else noise(*shape)
        return export(First(model(model.config_class(**sizes)), name), {name: x}, path)

    return write


SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}

PROFILED: dict[str, Maker] = {
    "lraspp": net(lambda: Logits("lraspp_mobilenet_v3_large"), 1, 3, 320, 320),
    "unet": net(lambda: UNet(3, 16, 4), 1, 3, 192, 192),
    "segformer": hugging_face("SegformerForSemanticSegmentation", "pixel_values", 1, 3, 256, 256),
    "edsr": net(edsr, 1, 3, 64, 64),
    "fsrcnn": net(fsrcnn, 1, 1, 128, 128),
    "dcgan": net(dcgan, 4, 100, 1, 1),
    "diffusion_decoder": net(diffusion_decoder, 1, 4, 24, 24),
    "melgan": net(melgan, 1, 80, 64),
    "wav2vec2": hugging_face("Wav2Vec2Model", "input_values", 1, 16000, **SMALL),
    "electra": hugging_face("ElectraModel", "input_ids", 1, 128),
    **{
        name: classifier(name)
        for name in [
            "mobilenetv2_100", "efficientnet_b0", "ghostnet_100", "mobilevit_xs", "regnety_004",
            "convnext_atto", "densenet121", "swin_tiny_patch4_window7_224", "poolformer_s12", "repvgg_a0",
        ]
    },
}  # fmt: skip

HELD_OUT: dict[str, Maker] = {
    "deeplabv3": net(lambda: Logits("deeplabv3_mobilenet_v3_large"), 1, 3, 320, 320),
    "fcn": net(lambda: Logits("fcn_resnet50"), 1, 3, 128, 128),
    "espcn": net(espcn, 1, 1, 192, 192),
    "style_transfer": net(style_transfer, 1, 3, 160, 160),
    "hifigan": hugging_face("SpeechT5HifiGan", "spectrogram", 1, 32, 80, upsample_initial_channel=128, initializer_range=0.05),
    "audio_spectrogram": hugging_face("ASTModel", "input_values", 1, 256, 128, max_length=256, **SMALL),
    "albert": hugging_face("AlbertModel", "input_ids", 1, 128, **SMALL),
    "deberta": hugging_face("DebertaV2Model", "input_ids", 1, 128, relative_attention=True, vocab_size=8000, **SMALL),
    "inception_v3": classifier("inception_v3", 299),
    **{
        name: classifier(name)
        for name in [
            "mnasnet_100", "mobilenetv4_conv_small", "lcnet_100", "rexnet_100", "resnext50_32x4d", "dla34",
            "hrnet_w18_small", "levit_128s", "deit_tiny_patch16_224", "pvt_v2_b0", "edgenext_xx_small",
        ]
    },
}  # fmt: skip

if __name__ == "__main__":
    main(PROFILED, HELD_OUT)
