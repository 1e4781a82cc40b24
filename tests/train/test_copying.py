"""A new EAGLE-3 head must copy from its text before it has taken a step."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from drafthead.heads.eagle import Eagle3Config, Eagle3Head
from drafthead.train.data.batches import TrainBatch
from drafthead.train.data.examples import REPLY
from drafthead.train.fitting.copying import start_copying
from drafthead.train.objectives import build_objective
from drafthead.train.objectives.eagle import COPYING_ROPE_THETA
from drafthead.train.recipe import TrainRecipe

VOCABULARY, WIDTH = 500, 128


def batch_of(tokens, embedding):
    """The shallowest tap, which is listed second, mixes each token with the one before it."""
    shallow = embedding[tokens] + 0.3 * embedding[tokens.roll(1, 1)].flip(-1)
    features = torch.cat((torch.randn_like(shallow), shallow), -1)
    return TrainBatch(tokens, torch.full_like(tokens, REPLY), features, shallow)


@pytest.mark.parametrize(("kv_heads", "is_tied", "share"), [(3, True, 0.5), (3, False, 0.5), (1, True, 0.2)])
def test_an_untrained_head_continues_a_repeated_passage(kv_heads, is_tied, share):
    """A single KV head can carry only half of an embedding's channels."""
    torch.manual_seed(0)
    embedding = torch.randn(VOCABULARY, WIDTH) + 1
    output = embedding if is_tied else embedding @ torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    config = Eagle3Config(
        hidden_size=WIDTH, vocab_size=VOCABULARY, draft_vocab_size=VOCABULARY, intermediate_size=32, num_q_heads=3,
        num_kv_heads=kv_heads, head_dim=64, taps=[5, 1], norm_before_fc=True,
        rope_parameters={"rope_type": "default", "rope_theta": COPYING_ROPE_THETA},
    )  # fmt: skip
    head = Eagle3Head(config).requires_grad_(False)
    head.token_ids.copy_(torch.arange(VOCABULARY))
    head.lm_head.weight.copy_(output)
    teacher = SimpleNamespace(embedding=embedding, weight=output, device=output.device, output_rows=lambda ids: None)
    repeated = torch.stack([torch.randperm(VOCABULARY)[:20] for _ in range(8)]).repeat(1, 2)

    def share_copied():
        drafts = build_objective(head, teacher, TrainRecipe()).draft(batch_of(repeated, embedding), 1)[0]
        return (drafts[:, 20:-2] == repeated[:, 22:]).float().mean()

    assert share_copied() < 0.05
    texts = torch.randint(VOCABULARY, (8, 1, 200))
    batches = SimpleNamespace(training=np.arange(8), load=lambda indices: batch_of(texts[indices[0]], embedding))
    start_copying(head, embedding, batches)
    assert share_copied() > share
