"""A head's acceptance on a target that the engine cannot run: its chains against transformers' own greedy replies."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UserError
from ...base.models.architecture import run_for_features
from ...base.stats import Stats
from ...kernels.backends import reference_kernels
from ..drafting.models.heads import serve_head
from ..drafting.models.on_known_text import DraftingAlone
from ..loading import Models
from .reference import AnsweredTurn, load_where_it_fits

CHAIN = 3


class TransformersEnds:
    """The `TargetEnds` of a transformers model. A scale or a cap on its logits changes no greedy choice."""

    def __init__(self, model: Any, models: Models) -> None:
        self.kernels, self.dtype, self.device = reference_kernels(), models.dtype, models.device
        self.num_layers, self.max_positions = models.source.text_config.num_hidden_layers, models.max_model_len + CHAIN
        embedding = model.get_input_embeddings().weight.data.to(self.device)
        self.hidden_size = embedding.shape[1]
        self.embed: Callable[[Tensor], Tensor] = lambda tokens: embedding[tokens.clamp(max=len(embedding) - 1)]
        output = [tensor.data.to(self.device) for tensor in model.get_output_embeddings().parameters()]
        self.logits: Callable[[Tensor], Tensor] = lambda hidden: F.linear(hidden, *output).float()
        self.vocab_size = len(output[0])


@torch.no_grad()
def teacher_forced_acceptance(models: Models, turns: Sequence[AnsweredTurn]) -> Stats:
    """It equals what the engine would accept with a chain of 3 and no lookup."""
    assert models.head is not None
    if not turns:
        raise UserError(f"no prompt fits the context of {models.source.name}, so there is nothing to measure.")
    model = load_where_it_fits(models.source, models.dtype, models.device)
    page_size = max(len(turn.prompt) + len(turn.reply.tokens) for turn in turns)
    page_size += max(CHAIN, models.head.config.block_size)
    head = serve_head(models.head, TransformersEnds(model, models), page_size, 1, rounded=False)
    stats = Stats(max_depth=min(CHAIN, head.max_depth))
    for turn in turns:
        text = [*turn.prompt, *turn.reply.tokens]
        tokens = torch.tensor(text, device=models.device)
        drafting = DraftingAlone(head, tokens, run_for_features(model, tokens[None], head.taps)[0][0], page_size)
        root = len(turn.prompt) - 1
        while root < len(text) - 1:
            drafts, following = drafting.chain(root, stats.max_depth), text[root + 1 : -1]  # a round ends on a sample
            accepted = sum(itertools.takewhile(bool, map(operator.eq, drafts, following)))
            stats.rounds_by_accepted[accepted] += 1
            root += accepted + 1
    return stats
