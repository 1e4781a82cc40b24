"""A sampled vocabulary must estimate the loss over the whole one, whatever the batch around an example is."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import make_head
from torch.testing import assert_close

from drafthead.base.models.source import ModelSource
from drafthead.train.data.batches import TrainBatch
from drafthead.train.data.examples import REPLY
from drafthead.train.losses import LOSSES
from drafthead.train.objectives import build_objective
from drafthead.train.objectives.sampled_vocabulary import VocabularySampler
from drafthead.train.recipe import TrainRecipe
from drafthead.train.teacher.transformers_model import TeacherModel


def test_the_offsets_make_a_sample_stand_for_the_whole_vocabulary():
    token_ids, counts = np.arange(0, 4000, 2), 10000 // np.arange(1, 4001)
    sampler, text = VocabularySampler(token_ids, counts, 200), torch.tensor([3998, 7, 1000])
    draws = [sampler.draw(text, seed) for seed in range(200)]
    assert all({3998, 1000} <= set(token_ids[rows]) for rows, _ in draws)
    assert np.mean([len(rows) for rows, _ in draws]) == pytest.approx(202, rel=0.02)
    assert np.mean([offsets.exp().sum() for _, offsets in draws]) == pytest.approx(2000, rel=0.03)


@pytest.mark.parametrize("kind", ["eagle3", "eagle", "medusa", "dspark"])
def test_a_sampled_loss_is_independent_of_the_batch_and_leaves_the_output_layer_alone(target, kind):
    teacher, head = TeacherModel.load(ModelSource(target), torch.float32, torch.device("cpu")), make_head(kind)
    tokens, marks = torch.randint(3, 259, (2, 9)), torch.full((2, 9), REPLY)
    batch = TrainBatch(tokens, marks, *teacher.features(tokens, head.config.taps_for(3)), seeds=[5, 6])
    whole = build_objective(head.requires_grad_(), teacher, TrainRecipe())
    totals = whole.token_weights(marks).sum((1, 2))
    whole_loss = whole.score(batch, totals)[0]

    sampled = build_objective(head, teacher, TrainRecipe(sampled_vocab_size=16))
    loss = sampled.score(batch, totals)[0]
    alone = [replace(batch, **{name: value[at : at + 1] for name, value in vars(batch).items()}) for at in (0, 1)]
    assert_close(loss, sum(sampled.score(each, totals)[0] for each in alone))
    assert loss != whole_loss
    loss.backward()
    untrained = {name for name, parameter in head.named_parameters() if parameter.grad is None}
    assert untrained == {name for name in dict(head.named_parameters()) if name.startswith("lm_head")}


def test_the_logit_error_ignores_a_shift_and_sees_unlikely_tokens():
    teacher_logits, loss = torch.tensor([[9.0, 8.0, -9.0, -12.0]]), LOSSES["ce_mse"].function
    probabilities, swapped = teacher_logits.softmax(-1), teacher_logits[:, [0, 1, 3, 2]]
    least = LOSSES["ce"].function(teacher_logits, probabilities)
    assert_close(loss(teacher_logits + 5, probabilities), least)
    assert_close(loss(swapped, probabilities), least + 0.2 * (9 + 9) / 4)
