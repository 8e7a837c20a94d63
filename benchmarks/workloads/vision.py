"""Training steps of networks for images."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from . import networks
from .program import Limits, Outputs, Program, Step, backward


def _train(network: nn.Module, images: Tensor) -> Outputs:
    """The labels take the classes in turn."""
    logits = network(images)
    labels = torch.arange(logits[:, 0].numel(), device=images.device) % logits.shape[1]
    loss = nn.functional.cross_entropy(logits, labels.view_as(logits[:, 0]))
    return backward(network, logits, loss)


def vit(batch: int, pixels: int, layers: int, width: int) -> Step:
    import timm

    shape = dict(img_size=pixels, depth=layers, embed_dim=width)
    network = timm.create_model("vit_base_patch16_224", pretrained=False, **shape)
    return partial(_train, network, torch.randn(batch, 3, pixels, pixels))


def convolutional(build: Callable, batch: int, pixels: int, width: int, channels_last: int) -> Step:
    layout = torch.channels_last if channels_last else torch.preserve_format
    network, images = build(width), torch.randn(batch, 3, pixels, pixels)
    return partial(_train, network.to(memory_format=layout), images.to(memory_format=layout))


def convnext(batch: int, pixels: int, width: int) -> Step:
    import timm

    widths = [width << stage for stage in range(4)]
    network = timm.create_model("convnext_tiny", pretrained=False, dims=widths)
    return partial(_train, network, torch.randn(batch, 3, pixels, pixels))


# The gradients' limit is loose, since chance decides it: a few ReLUs and maxima flip.
_LIMITS = Limits(least_gain=1.6, most_errors={"result": 2, "gradients": 10})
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
        usual=dict(batch=64, pixels=224, width=64, channels_last=0),
        tiny=dict(batch=4, pixels=64, width=2, channels_last=0),
        limits=_LIMITS,
    ),
    "unet": Program(
        "U-Net",
        partial(convolutional, networks.unet),
        usual=dict(batch=8, pixels=256, width=64, channels_last=0),
        tiny=dict(batch=2, pixels=32, width=2, channels_last=0),
        limits=_LIMITS,
    ),
    "convnext": Program(
        "ConvNeXt-T",
        convnext,
        usual=dict(batch=48, pixels=224, width=96),
        tiny=dict(batch=2, pixels=32, width=4),
    ),
}
