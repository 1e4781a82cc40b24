"""Compares the unroll, the loss and held-out acceptance with slower ways of computing them."""

from dataclasses import replace

import datasets
import pytest
import torch
import torch.nn.functional as F
from rigs import engine
from tiny import make_head, make_target
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from drafthead.base.models.source import ModelSource
from drafthead.heads import load_head
from drafthead.serve import SamplingParams
from drafthead.train.data.batches import Batches, TrainBatch
from drafthead.train.data.examples import IGNORED, PROMPT, REPLY
from drafthead.train.fitting.held_out import measure_acceptance
from drafthead.train.objectives import build_objective
from drafthead.train.objectives.unrolled_attention import UnrolledAttention
from drafthead.train.recipe import TrainRecipe
from drafthead.train.teacher.features import FeatureCache
from drafthead.train.teacher.transformers_model import TeacherModel

CPU = torch.device("cpu")


def setup(target, kind="eagle3", length=9, head=None, **recipe):
    teacher = TeacherModel.load(ModelSource(target), torch.float32, CPU)
    head = (head or make_head(kind)).requires_grad_()
    tokens, marks = torch.randint(3, 259, (2, length)), torch.full((2, length), REPLY)
    marks[:, :4], marks[1, -2:] = PROMPT, IGNORED
    batch = TrainBatch(tokens, marks, *teacher.features(tokens, head.config.taps_for(3)))
    return build_objective(head, teacher, TrainRecipe(**recipe)), batch


def gradients(objective, loss):
    return torch.autograd.grad(loss, list(objective.parameters()))


@pytest.mark.parametrize("window", [None, 2, 5, 8])
def test_unrolled_attention_equals_a_dense_mask(monkeypatch, window):
    monkeypatch.setattr("drafthead.train.objectives.unrolled_attention.QUERIES_PER_CALL", 3)
    still = torch.stack((torch.ones(20, 1, 8), torch.zeros(20, 1, 8)), 2)
    steps = torch.randn(4, 3, 2, 7, 8, dtype=torch.float64, requires_grad=True)
    attention = UnrolledAttention(still, 8, window)
    for step, qkv in enumerate(steps):
        mask = torch.cat([torch.ones(7, 7).tril(), *[torch.eye(7)] * step], 1).bool()
        positions = torch.arange(step + 1)[:, None] + torch.arange(7)
        mask &= positions[-1, :, None] - positions.flatten() < (window or 99)
        keys, values = (torch.cat(list(steps[: step + 1, part]), 1) for part in (1, 2))
        found, expected = attention.at(step, *qkv), F.scaled_dot_product_attention(qkv[0], keys, values, mask)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(x.square().sum(), steps, retain_graph=True) for x in (found, expected)))


def test_which_tokens_count_at_each_depth(target):
    objective, _ = setup(target)
    weights = objective.token_weights(torch.tensor([[IGNORED, PROMPT, PROMPT, REPLY, REPLY, IGNORED]]))
    assert_close(weights[:, 0], torch.tensor([[0, 0, 0.3, 1, 1, 0], [0, 0, 0, 1, 1, 0], [0, 0, 0, 0, 1, 0]]))


@pytest.mark.parametrize("loss", ["ce", "lk"])
@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa"])
def test_the_chunked_loss_equals_its_definition(target, kind, loss):
    objective, batch = setup(target, kind, loss=loss)
    objective._rows_at_once = lambda: 3
    weights = objective.token_weights(batch.marks)
    found, _ = objective(batch, weights.sum((1, 2)))
    everything = objective.teacher.model(batch.tokens).logits.softmax(-1)
    wanted = everything if kind == "eagle" else everything[..., objective.head.token_ids]
    expected, decay = 0, [0.8**depth for depth in range(objective.depth)]
    for depth, hidden in enumerate(objective.unroll(batch.tokens, batch.features, objective.depth)):
        hidden, p = hidden[:, : -depth - 2], wanted[:, depth + 1 : -1]
        q = objective.draft_logits(hidden, depth).softmax(-1)
        each = -(p / p.sum(-1, keepdim=True) * q.log()).sum(-1)
        if loss == "lk":
            overlap = torch.minimum(p, q).sum(-1)
            each = torch.lerp(1 - overlap, each, (-3 * overlap).exp().detach())
        if kind == "eagle":
            each = each + F.smooth_l1_loss(hidden, batch.final[:, depth + 1 : -1], reduction="none").mean(-1)
        expected += decay[depth] / sum(decay) * (each * weights[depth, :, depth + 2 :]).sum() / weights[depth].sum()
    assert_close(found, expected)
    assert_close(gradients(objective, found), gradients(objective, expected), atol=1e-4, rtol=1e-4)


def test_padding_and_splitting_leave_the_gradient_alone(target):
    objective, batch = setup(target)
    totals = objective.token_weights(batch.marks).sum((1, 2))
    tensors = (batch.tokens, batch.marks, batch.features, batch.final)
    parts = [TrainBatch(*(x[row : row + 1, :end] for x in tensors)) for row, end in enumerate((9, 7))]
    parts.append(replace(batch, marks=batch.marks * IGNORED))
    split = sum(objective(part, totals)[0] for part in parts)
    assert_close(gradients(objective, split), gradients(objective, objective(batch, totals)[0]), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_neither_whole_logits_nor_a_dense_mask_exist(tmp_path, kind):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype != torch.uint8:  # bytes are views of a weights file
                self.size = max(self.size, result.numel())
            return result

    target = make_target(tmp_path, vocab_size=30000, max_position_embeddings=2048)
    with Largest() as largest:
        head = make_head(kind, draft_vocab_size=101)
        objective, batch = setup(target, length=2000, head=head, loss="lk", num_anchors=200)
        objective(batch, torch.ones(objective.depth))[0].backward()
    assert 1e6 < largest.size < 2000 * 2000


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma2", {"final_logit_softcapping": 2.0}), ("granite", {"logits_scaling": 4.0}), ("phi", {})],
)
def test_the_teacher_reproduces_any_models_logits(tmp_path, family, settings):
    teacher = TeacherModel.load(ModelSource(make_target(tmp_path, family, **settings)), torch.float32, CPU)
    tokens = torch.randint(3, 259, (2, 8))
    features, final = teacher.features(tokens, [0, 2])
    assert_close(teacher.logits(final), teacher.model(tokens).logits, atol=1e-4, rtol=1e-4)
    assert_close(teacher.features(tokens[1:, :5], [0, 2])[0], features[1:, :5], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "dspark"])
def test_held_out_acceptance_equals_the_engines(target, trained, kind):
    head, prompts = load_head(trained(kind).head_path), [[5, 6, 7], [40, 41], [90] * 9]
    fast = engine(target, head, num_speculative_tokens=3)
    replies = [result.token_ids for result in fast.generate(prompts, SamplingParams(temperature=0, max_tokens=60))]
    rows = [
        {"tokens": p + r, "marks": [PROMPT] * len(p) + [REPLY] * len(r), "length": len(p + r)}
        for p, r in zip(prompts, replies)
    ]
    objective, _ = setup(target, head=head)
    batches = Batches(
        datasets.Dataset.from_list(rows), FeatureCache(objective.teacher, head.config.taps_for(3)), 1, 1, 0
    )
    batches.held_out = torch.arange(3).numpy()
    assert measure_acceptance(objective, objective, batches).rounds_by_accepted == fast.stats.rounds_by_accepted
    assert fast.stats.mean_acceptance_length > 1.1
