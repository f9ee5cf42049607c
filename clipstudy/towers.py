"""An image tower as a chain of named layers, whose outputs can be read and edited.

Every layer's output has the shape [images, channels, positions...]. The last layer's output is the image embedding.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from clipstudy.cli import UserError

Layer = Callable[[Tensor], Tensor]


def image_features(visual: nn.Module, images: Tensor) -> Tensor:
    """Return the tower's image features in fp32, not normalised. Some of open_clip's towers also return tokens."""
    output = visual(images)
    if isinstance(output, dict):
        output = output["pooled"]
    elif isinstance(output, tuple):
        output = output[0]
    return output.float()


def has_layers(visual: nn.Module) -> bool:
    """Say whether `layers` can take this tower apart."""
    return isinstance(visual, ModifiedResNet | VisionTransformer) or is_plain_sequence(visual)


def is_plain_sequence(visual: Any) -> bool:
    """Say whether this is a timm tower that only calls its blocks in turn, as Conv-tiny does."""
    return isinstance(getattr(visual, "trunk", None), nn.Sequential) and len(visual.head) == 0


def layers(visual: Any) -> dict[str, Layer]:
    """Return the tower's layers by name. Calling them in turn gives the same result as calling the tower."""
    if isinstance(visual, ModifiedResNet):
        return resnet_layers(visual)
    if isinstance(visual, VisionTransformer):
        return vit_layers(visual)
    if is_plain_sequence(visual):
        return dict(visual.trunk.named_children())
    raise UserError(
        f"this needs the tower's layers, which are known for open_clip's ResNet and ViT towers and for Conv-tiny, "
        f"but not for this {type(visual).__name__}. The analyses embeddings and sae work on any tower"
    )


def resnet_layers(visual: Any) -> dict[str, Layer]:
    chain: dict[str, Layer] = {
        "act1": nn.Sequential(visual.conv1, visual.bn1, visual.act1),
        "act2": nn.Sequential(visual.conv2, visual.bn2, visual.act2),
        "act3": nn.Sequential(visual.conv3, visual.bn3, visual.act3),
        "avgpool": visual.avgpool,
    }
    blocks = [*visual.layer1, *visual.layer2, *visual.layer3, *visual.layer4]
    for number, block in enumerate(blocks, 1):
        chain[f"resblock{number}"] = block
    chain["attnpool"] = visual.attnpool
    return chain


@dataclasses.dataclass
class VitBlock:
    """A transformer block that works on [images, channels, tokens]. open_clip has the channels last."""

    visual: Any
    index: int

    def __call__(self, x: Tensor) -> Tensor:
        tokens = self.visual._embeds(x) if self.index == 0 else x.mT  # the first block starts from the pixels
        return self.visual.transformer.resblocks[self.index](tokens).mT


def vit_layers(visual: Any) -> dict[str, Layer]:
    def head(x: Tensor) -> Tensor:
        pooled, _ = visual._pool(x.mT)
        return pooled if visual.proj is None else pooled @ visual.proj

    chain: dict[str, Layer] = {}
    for index in range(len(visual.transformer.resblocks)):
        chain[f"block{index + 1}"] = VitBlock(visual, index)
    chain["head"] = head
    return chain


def through(chain: Iterable[Layer], x: Tensor) -> Tensor:
    """Put `x` through each layer in turn."""
    for layer in chain:
        x = layer(x)
    return x


def by_channel(x: Tensor) -> Tensor:
    """Reshape a layer's output to [images, channels, positions]."""
    return x.reshape(*x.shape[:2], -1)


def require_layer(visual: nn.Module, name: str) -> None:
    names = list(layers(visual))
    if name not in names:
        raise UserError(f"unknown layer {name!r}; choose from: {', '.join(names)}")


@contextlib.contextmanager
def editing(visual: Any, name: str, edit: Layer) -> Iterator[None]:
    """Replace a layer's output by `edit(output)` whenever the tower is called inside this `with` block."""
    require_layer(visual, name)
    layer = layers(visual)[name]

    def hook(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        before = output.mT if isinstance(layer, VitBlock) else output
        after = edit(before)
        if after.shape != before.shape:
            raise UserError(
                f"an edit must keep the shape of {name}, {list(before.shape)}, but gave {list(after.shape)}"
            )
        after = after.to(before.dtype)
        return after.mT if isinstance(layer, VitBlock) else after

    if isinstance(layer, VitBlock):
        module = visual.transformer.resblocks[layer.index]
    elif isinstance(layer, nn.Sequential):
        module = layer[-1]  # a ResNet calls the parts of its stem directly
    elif isinstance(layer, nn.Module):
        module = layer
    else:
        module = visual  # a ViT's head is the end of the tower
    with module.register_forward_hook(hook):
        yield


def operations_per_image(visual: Any) -> int:
    """Count the floating-point operations of one image's pass through the tower. This is the same on any machine."""
    size = visual.preprocess_cfg["size"]
    height, width = (size, size) if isinstance(size, int) else size
    image = torch.zeros(1, 3, height, width, device=next(visual.parameters()).device, requires_grad=True)
    # With no gradient, torch would use a fused attention that the counter cannot see into.
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        visual(image)
    return counter.get_total_flops()
