"""Letting timm's and torchvision's vision transformers train on images of other sizes than their own.

A ViT learns a position embedding for each patch of one grid. On another grid, the embeddings are resampled
in each step, and their gradient flows back to the full grid. So the parameters never change their shape: the
optimizer, the EMA and checkpoints see the plain model, and a CUDA graph only sees a new input shape.

The resampling is timm's for `dynamic_img_size` (bicubic, with antialiasing), but written as two matrix
products. On a GPU, the backward of `interpolate` adds with atomics, so a run with it would not repeat.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import vision_transformer

from dali_imagenet.models.plain_vit import PlainViT


def patch_size(model: nn.Module) -> int:
    """The side of a vision transformer's patches. 1 for any other model."""
    for layer in model.modules():
        if isinstance(layer, vision_transformer.VisionTransformer):
            return layer.patch_size
        if isinstance(layer, PlainViT):
            return layer.stem.stride[0]
        if size := getattr(getattr(layer, "patch_embed", None), "patch_size", None):
            return size if isinstance(size, int) else max(size)
    return 1


def make_resizable(model: nn.Module) -> None:
    """Change each ViT in `model` in place. At its own size, it computes exactly what it did before."""
    for layer in model.modules():
        vit: Any = layer
        if type(vit) is vision_transformer.VisionTransformer:
            vit._process_input = partial(_torchvision_patches, vit)
            vit.encoder.forward = partial(_torchvision_encoder, vit.encoder)
        elif _is_timm_vit_of_one_size(vit):
            vit.patch_embed.strict_img_size = False
            vit._pos_embed = partial(_timm_positions, vit)


def resampled(positions: Tensor, prefix: int, patches: int) -> Tensor:
    """1 x tokens x width embeddings, for a square grid of `patches`. The first `prefix` have no place."""
    old, new = math.isqrt(positions.shape[1] - prefix), math.isqrt(patches)
    if old == new:
        return positions
    identity = torch.eye(old, device=positions.device)[None, None]
    weights = functional.interpolate(identity, (new, old), mode="bicubic", antialias=True)[0, 0]
    weights = weights.to(positions.dtype)
    rows = weights @ positions[0, prefix:].reshape(old, -1)
    grid = weights @ rows.view(new, old, -1)
    return torch.cat([positions[:, :prefix], grid.view(1, patches, -1).to(positions.dtype)], dim=1)


def _is_timm_vit_of_one_size(layer: Any) -> bool:
    if not hasattr(layer, "patch_embed"):
        return False
    from timm.layers import PatchEmbed
    from timm.models.deit import VisionTransformerDistilled
    from timm.models.vision_transformer import VisionTransformer

    return (
        type(layer) in (VisionTransformer, VisionTransformerDistilled)
        and type(layer.patch_embed) is PatchEmbed
        and not layer.dynamic_img_size
    )


def _timm_positions(vit: Any, patches: Tensor) -> Tensor:
    if vit.pos_embed is None or patches.shape[1] == vit.patch_embed.num_patches:
        return type(vit)._pos_embed(vit, patches)
    learned = [getattr(vit, name, None) for name in ("cls_token", "dist_token", "reg_token")]
    prefix = [token.expand(len(patches), -1, -1) for token in learned if token is not None]
    if vit.no_embed_class:
        tokens = torch.cat([*prefix, patches + resampled(vit.pos_embed, 0, patches.shape[1])], dim=1)
    else:
        positions = resampled(vit.pos_embed, vit.num_prefix_tokens, patches.shape[1])
        tokens = torch.cat([*prefix, patches], dim=1) + positions
    return vit.pos_drop(tokens)


def _torchvision_patches(vit: Any, images: Tensor) -> Tensor:
    return vit.conv_proj(images).flatten(2).transpose(1, 2)


def _torchvision_encoder(encoder: Any, tokens: Tensor) -> Tensor:
    tokens = tokens + resampled(encoder.pos_embedding, 1, tokens.shape[1] - 1)
    return encoder.ln(encoder.layers(encoder.dropout(tokens)))
