"""A GPT-2 as a graph that takes a prompt or one more token, with a key-value cache.

The cache is an input, and the new keys and values are results. So the plans change nothing, and one
copy of the weights can serve any number of texts.
"""

from __future__ import annotations

import math
from functools import partial

from model import GPT2

import plait as flow
from plait import Tensor, nn
from plait.nn import functional as F


def _attend_to_prompt(new: list[Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    new.append(flow.cat([k, v]))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _attend_to_cache(
    new: list[Tensor], cache: Tensor, is_empty: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    keys, values = cache[len(new)].unbind(0)
    new.append(flow.cat([k, v]))
    past = (q @ keys.transpose(1, 2)).masked_fill(is_empty, -math.inf)
    scores = flow.cat([past, (q * k).sum(-1, keepdim=True)], -1) / math.sqrt(q.shape[-1])
    weights = scores.softmax(-1)
    return weights[..., :-1] @ values + weights[..., -1:] * v


class Decoder(nn.Graph):
    """Gives the next token's logits, and keys and values as [layer, 2, head, token, head size]."""

    def __init__(self, model: GPT2) -> None:
        super().__init__(enable_get_runtime_state_dict=True)
        self.model = model.eval()

    def build(
        self, tokens: Tensor, position: Tensor, cache: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`position` is that of the last token that counts. A prompt may be padded after it."""
        model = self.model
        new: list[Tensor] = []
        if cache is None:
            x = model.wte(tokens) + model.wpe.weight[: tokens.shape[1]]
            attend = partial(_attend_to_prompt, new)
        else:
            x = model.wte(tokens) + model.wpe(position)
            is_empty = flow.arange(cache.shape[3]) >= position
            attend = partial(_attend_to_cache, new, cache, is_empty)
        for block in model.h:
            x = block(x, attend)
        last = x[0] if cache is not None else x[0].index_select(0, position)
        return model.logits(model.ln_f(last))[0], flow.stack(new)
