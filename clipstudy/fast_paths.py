"""Faster ways to compute what open_clip computes. tests/test_model.py compares each with open_clip's own code."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from open_clip.modified_resnet import AttentionPool2d
from open_clip.transformer import ResidualAttentionBlock
from torch import Tensor, nn

# ---- Images ---------------------------------------------------------------------------------------------------------


class OneQueryPool(AttentionPool2d):
    """open_clip's attention pool, computed only for the one query whose answer it returns.

    With one query, the key and value projections need not be applied to every position: q.(Wx + b) = (qW).x + q.b, and
    the weighted sum of (Wx + b) is W(the weighted sum of x) + b.
    """

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(2).transpose(1, 2)
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + self.positional_embedding.to(x.dtype)  # [n, positions, c]
        heads = (self.num_heads, -1)
        query = self.q_proj(x[:, 0]).unflatten(1, heads)  # [n, heads, d]
        query = query * query.shape[-1] ** -0.5
        scores = torch.einsum("nhd,hdc->nhc", query, self.k_proj.weight.unflatten(0, heads)) @ x.transpose(1, 2)
        scores = scores + (query * self.k_proj.bias.view(heads)).sum(-1, keepdim=True)  # [n, heads, positions]
        pooled = torch.einsum("nhc,hdc->nhd", scores.softmax(-1) @ x, self.v_proj.weight.unflatten(0, heads))
        return self.c_proj(pooled.flatten(1) + self.v_proj.bias)


def fold_batch_norms(tower: nn.Module) -> None:
    """Merge each BatchNorm into the convolution before it, in place. The tower must be in eval mode."""
    for parent in list(tower.modules()):
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


# ---- Text -----------------------------------------------------------------------------------------------------------


class Prefixes(NamedTuple):
    """A batch's distinct captions as a grid [captions, length], and the distinct beginnings among them."""

    words: Tensor  # [prefixes]: each prefix's last token
    positions: Tensor  # [prefixes]: where that token stands in its caption
    layout: Tensor  # [captions * length]: the prefix that ends in each cell of the grid
    cells: Tensor  # [prefixes]: the first cell in which each prefix ends
    ends: Tensor  # [captions]: the cell of each end token
    order: Tensor  # [n]: the distinct caption of each of the batch's rows


def text_length(tokens: Tensor, device: torch.device) -> int:
    """Count the tokens of the longest caption. A GPU gets a rounded length, as cuDNN plans anew for every shape."""
    length = int(tokens.argmax(1).max()) + 1  # the end token has the highest id
    if device.type == "cuda":
        return min(tokens.shape[1], 16 * math.ceil(length / 16))
    return length


def find_prefixes(tokens: Tensor, device: torch.device) -> Prefixes:
    """Find the distinct beginnings of the captions. This is done on the host, so it never waits for the device."""
    length = text_length(tokens, device)
    captions, order = np.unique(tokens[:, :length].numpy(), axis=0, return_inverse=True)
    if device.type == "cuda":
        # The grid keeps the batch's height too, so that there are few shapes. A repeated caption adds no prefix.
        captions = np.pad(captions, ((0, len(tokens) - len(captions)), (0, 0)), "edge")
    last = captions.argmax(1)

    # The captions are sorted. So a caption has new prefixes from where it first differs from the one above it.
    is_new = np.arange(length) <= last[:, None]
    is_new[1:] &= np.logical_or.accumulate(captions[1:] != captions[:-1], axis=1)
    # Number the new prefixes. Any other cell takes the number above it.
    numbers = np.where(is_new, is_new.cumsum().reshape(is_new.shape) - 1, 0)
    layout = np.maximum.accumulate(numbers)

    cells = np.flatnonzero(is_new)
    ends = np.arange(len(captions)) * length + last
    arrays = [captions[is_new], cells % length, layout.ravel(), cells, ends, order.ravel()]
    return Prefixes(*(torch.from_numpy(array).to(device, non_blocking=True) for array in arrays))


def has_plain_text_tower(model: Any) -> bool:
    """Tell whether a model has CLIP's own text tower, which is causal and reads the end token."""
    if type(model) is not open_clip.CLIP or model.attn_mask is None or model.text_pool_type != "argmax":
        return False
    return all(type(block) is ResidualAttentionBlock for block in model.transformer.resblocks)


def encode_prefixes(model: Any, tokens: Tensor) -> Tensor:
    """Compute model.encode_text(tokens, normalize=True), with the work on each distinct prefix done once.

    Under a causal mask a position depends only on the tokens up to it. So padding needs no work, and captions
    share all the work on a common beginning. Only attention sees the captions laid out in rows.
    """
    prefixes = find_prefixes(tokens, model.logit_scale.device)
    count = len(prefixes.ends)
    length = len(prefixes.layout) // count
    needed = prefixes.cells
    x = model.token_embedding(prefixes.words)  # [prefixes, width]
    x = x + model.positional_embedding.index_select(0, prefixes.positions)
    for block in model.transformer.resblocks:
        attention = block.attn
        qkv = F.linear(block.ln_1(x), attention.in_proj_weight, attention.in_proj_bias)
        qkv = qkv.index_select(0, prefixes.layout).view(count, length, 3, attention.num_heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [captions, heads, length, d]
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(count * length, -1)
        if block is model.transformer.resblocks[-1]:  # from here on, only the end token matters
            needed = prefixes.ends
            x = x.index_select(0, prefixes.layout[needed])
        x = x + block.ls_1(attention.out_proj(mixed.index_select(0, needed)))
        x = x + block.ls_2(block.mlp(block.ln_2(x)))

    x = model.ln_final(x)
    if isinstance(model.text_projection, nn.Linear):
        x = model.text_projection(x)
    elif model.text_projection is not None:
        x = x @ model.text_projection
    return F.normalize(x.float(), dim=-1).index_select(0, prefixes.order)
