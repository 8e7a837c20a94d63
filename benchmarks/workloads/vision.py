"""Training steps of networks for images."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..convolutions import networks, steps
from .program import Outputs, Program, Step


def _train(network: nn.Module, images: Tensor) -> Outputs:
    outputs = steps.step(network, images)
    return Outputs(outputs.pop("logits"), list(outputs.values()))


def vit(batch: int, pixels: int, layers: int, width: int) -> Step:
    import timm

    shape = dict(img_size=pixels, depth=layers, embed_dim=width)
    network = timm.create_model("vit_base_patch16_224", pretrained=False, **shape)
    return partial(_train, network, torch.randn(batch, 3, pixels, pixels))


def convolutional(network: Callable[[int], nn.Module], batch: int, pixels: int, width: int) -> Step:
    return partial(_train, network(width), torch.randn(batch, 3, pixels, pixels))


PROGRAMS = {
    "vit": Program(
        "ViT-B",
        vit,
        usual=dict(batch=64, pixels=224, layers=12, width=768),
        tiny=dict(batch=2, pixels=32, layers=1, width=24),
    ),
    "resnet": Program(
        "ResNet-50",
        partial(convolutional, networks.resnet50),
        usual=dict(batch=64, pixels=224, width=64),
        tiny=dict(batch=4, pixels=64, width=2),
    ),
    "unet": Program(
        "U-Net",
        partial(convolutional, networks.unet),
        usual=dict(batch=8, pixels=256, width=64),
        tiny=dict(batch=2, pixels=32, width=2),
    ),
}
