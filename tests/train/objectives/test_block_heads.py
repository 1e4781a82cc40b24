"""Compares DFlash and DSpark with their definition. test_drafters.py compares the engine with the trainer."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from kernel_rigs import chain, close, everywhere, paged_cache
from rigs import engine, executor_of, scheduler_of, target_of
from tiny import BLOCK_HEADS, make_head, make_target
from torch.testing import assert_close
from transformers import AutoConfig

from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError, load_head
from drafthead.heads.modules import build_head
from drafthead.heads.rotary import rotary_table
from drafthead.kernels.records import Scoring
from drafthead.kernels.reference.layers import rotate
from drafthead.kernels.rows import slots_of
from drafthead.serve import SamplingParams
from drafthead.serve.drafting.models.self_check import replay_probe
from drafthead.train.data.batches import TrainBatch
from drafthead.train.data.examples import IGNORED, PROMPT, REPLY
from drafthead.train.fitting.new_head import plan_head
from drafthead.train.fitting.probe import make_probe
from drafthead.train.objectives import block_attention, build_objective
from drafthead.train.objectives.block import sample_anchors
from drafthead.train.recipe import TrainRecipe
from drafthead.train.recipe_reader import load_recipe
from drafthead.train.teacher.transformers_model import TeacherModel


@pytest.fixture(scope="module")
def teacher(target):
    return TeacherModel.load(ModelSource(target), torch.float32, torch.device("cpu"))


def setup(teacher, name, length=12, **recipe):
    head = make_head(name.split("-")[0], **BLOCK_HEADS[name]).requires_grad_()
    tokens, marks = torch.randint(3, 259, (2, length)), torch.full((2, length), REPLY)
    marks[:, :4], marks[1, -2:] = PROMPT, IGNORED
    batch = TrainBatch(tokens, marks, *teacher.features(tokens, head.config.taps), seeds=[11, 12])
    return build_objective(head, teacher, TrainRecipe(**recipe)), batch


def gradients(objective, loss):
    return torch.autograd.grad(loss, [each for each in objective.parameters() if each.requires_grad])


def one_block(head, embedding, tokens, features, anchor):
    """Compute the hidden states of one block's slots by the published rules, without the trainer's attention."""
    config, size = head.config, head.config.block_size
    angles = rotary_table(config.rope_parameters, 8, config.max_position_embeddings, anchor + size)
    context = head.hidden_norm(head.fc(features[:anchor]))
    table = embedding if head.embed_tokens is None else head.embed_tokens.weight
    stream = table[[int(tokens[anchor]), *[config.mask_token_id] * (size - 1)]]
    own, seen = torch.arange(anchor, anchor + size)[:, None], torch.arange(anchor + size)
    for layer, kind in zip(head.layers, config.layer_types):
        slides, attention, x = kind == "sliding_attention", layer.self_attn, layer.input_layernorm(stream)
        visible = (seen <= own) | (not (slides if config.causal is None else config.causal))
        if slides:
            visible &= seen >= (anchor if config.window_from_anchor else own + 1) - config.sliding_window
        both = torch.cat((context, x))
        q = rotate(attention.q_norm(attention.q_proj(x).view(size, -1, 8)), angles[anchor:])
        k = rotate(attention.k_norm(attention.k_proj(both).view(len(both), -1, 8)), angles)
        v = attention.v_proj(both).view(len(both), -1, 8)
        out = F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in (q, k, v)), visible, enable_gqa=True)
        stream = stream + attention.o_proj(out.transpose(0, 1).flatten(1))
        stream = stream + layer.mlp(layer.post_attention_layernorm(stream))
    return head.norm(stream)[0 if config.sample_from_anchor else 1 :]


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCK_HEADS)
def test_the_loss_equals_its_definition(teacher, monkeypatch, name):
    """The limit on masks is set so low that the attention is chunked and recomputed."""
    monkeypatch.setattr(block_attention, "MASK_CELLS", 8 * 3000)
    loss = "lk" if "draft-vocabulary" in name else "ce"
    objective, batch = setup(teacher, name, length=16, loss=loss, confidence_weight=0.7)
    objective._rows_at_once = lambda: 17
    head, weights = objective.head, objective.token_weights(batch.marks)
    found, accuracy = objective(batch, weights.sum((1, 2)))

    wanted = teacher.model(batch.tokens).logits.softmax(-1).detach()
    wanted = wanted if head.token_ids is None else wanted[..., head.token_ids]
    output, decay = (
        teacher.weight if head.lm_head is None else head.lm_head.weight,
        0.8 ** torch.arange(objective.depth),
    )
    expected, hits = 0, torch.zeros(objective.depth)
    for row, tokens in enumerate(batch.tokens):
        for anchor in range(1, 15):
            hidden = one_block(head, teacher.embedding, tokens, batch.features[row], anchor)[: 15 - anchor]
            slots = torch.arange(len(hidden))
            p, logits, codes = wanted[row, anchor + slots], hidden @ output.T, None
            if head.markov_head is not None:
                codes = head.markov_head.markov_w1(tokens[anchor + slots])
                logits = logits + head.markov_head.markov_w2(codes)
            overlap = torch.minimum(p, logits.softmax(-1)).sum(-1)
            each = F.cross_entropy(logits, p / p.sum(-1, keepdim=True), reduction="none")
            if loss == "lk":
                each = torch.lerp(1 - overlap, each, (-3 * overlap).exp().detach())
            if head.confidence_head is not None:
                confidence = head.confidence_head(hidden, codes).sigmoid()
                each = each + 0.7 * F.binary_cross_entropy(confidence, overlap.detach(), reduction="none")
            shares = weights[slots, row, anchor + 1 + slots] / weights.sum((1, 2))[slots]
            expected += (each * shares * decay[slots] / decay.sum()).sum()
            hits[slots] += shares * (logits.argmax(-1) == p.argmax(-1))
    assert_close(found, expected)
    assert_close(accuracy, hits)
    assert_close(gradients(objective, found), gradients(objective, expected), atol=1e-4, rtol=1e-4)


def test_sampled_anchors_weigh_as_much_as_all_on_average():
    weights = torch.tensor([[[0, 0, 0, 0, 0.3, 0.3, 1, 1, 1, 0]]]).expand(2, 600, -1)
    anchors = sample_anchors(weights, 2, range(600))
    assert set(anchors.positions.flatten().tolist()) == set(range(2, 8))
    assert (anchors.positions[:, 0] != anchors.positions[:, 1]).all()
    assert_close(anchors.weights.sum((0, 1)), weights.sum((1, 2)), atol=0, rtol=0.06)


def test_padding_and_splitting_leave_the_sampled_gradient_alone(teacher):
    objective, batch = setup(teacher, "dspark", num_anchors=3)
    totals = objective.token_weights(batch.marks).sum((1, 2))
    tensors = (batch.tokens, batch.marks, batch.features, batch.final)
    parts = [TrainBatch(*(x[row, None, :end] for x in tensors), [11 + row]) for row, end in enumerate((12, 10))]
    parts.append(TrainBatch(*(x[:1, :3] * 0 for x in tensors)))  # the batch of a rank with no examples
    split, whole = sum(objective(part, totals)[0] for part in parts), objective(batch, totals)[0]
    assert_close(gradients(objective, split), gradients(objective, whole), atol=1e-5, rtol=1e-4)
    assert not any(each.any() for each in gradients(objective, objective(parts[2], totals)[0]))
    assert objective(replace(batch, seeds=[13, 14]), totals)[0] != whole


@pytest.mark.parametrize("name", ["dflash", "dspark-draft-vocabulary"])
def test_autocast_changes_the_gradient_little(teacher, monkeypatch, name):
    monkeypatch.setattr(block_attention, "MASK_CELLS", 8 * 3000)
    objective, batch = setup(teacher, name)
    totals = objective.token_weights(batch.marks).sum((1, 2))
    with torch.autocast("cpu", torch.bfloat16):
        mixed, _ = objective(batch, totals)
    found, expected = (
        torch.cat([each.flatten() for each in gradients(objective, loss)])
        for loss in (mixed, objective(batch, totals)[0])
    )
    assert 0.99 < F.cosine_similarity(found, expected, 0) < 1 - 1e-6


def test_a_long_text_keeps_no_mask_for_the_backward_pass(tmp_path):
    source = ModelSource(make_target(tmp_path, max_position_embeddings=2048))
    teacher = TeacherModel.load(source, torch.float32, torch.device("cpu"))
    objective, batch = setup(teacher, "dflash", length=1500, num_anchors=200)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        objective(batch, torch.ones(4))
    assert any(1500 in shape for shape in saved)
    assert not any(len(shape) == 4 and shape[-1] >= 1500 for shape in saved)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize(("window", "from_root"), [(0, False), (70, False), (7, True)])
def test_the_kernels_attend_within_a_block(ours, two_way, window, from_root):
    prefixes, size = [0, 62, 131], 5
    tables, cache = paged_cache([prefix + size for prefix in prefixes], torch.float32, 16)
    queries, scoring = torch.randn(15, 4, 16), Scoring(window=window, window_from_root=from_root, two_way=two_way)
    found = ours.plan_attention(chain(tables, torch.tensor(prefixes), size))(queries, cache, scoring)
    for row, query in enumerate(queries):
        root, own = prefixes[row // size], prefixes[row // size] + row % size
        oldest = max(0, (root if from_root else own) + 1 - window) if window else 0
        entries = torch.arange(oldest, root + size if two_way else own + 1)
        keys, values = cache[slots_of(tables[row // size, None], entries[None], 4)[0]].permute(1, 2, 0, 3)
        close(found[row], F.scaled_dot_product_attention(query[:, None], keys, values, enable_gqa=True).flatten())


@pytest.mark.parametrize(
    "change", [{"causal": True}, {"mask_token_id": 5}, {"sample_from_anchor": False}, {"block_size": 6}], ids=str
)
def test_the_self_check_covers_the_block(target, teacher, change):
    """A causal block's first slot sees no mask, so only the later ones can tell that the mask token is wrong."""
    head = make_head("dspark", causal="mask_token_id" in change)
    head.config = replace(head.config, target_fingerprint=ModelSource(target).fingerprint)
    tokens = torch.randint(3, 259, (12,))
    features, _ = teacher.features(tokens[None], head.config.taps)
    head.probe = make_probe(build_objective(head, teacher, TrainRecipe()), tokens, features[0], 2)
    engine(target, head, num_speculative_tokens=1)
    head.config = replace(head.config, **change)
    with pytest.raises(UserError, match="failed its self-check"):
        engine(target, head, num_speculative_tokens=1)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_block_longer_than_the_round_stays_in_its_pages(target, dtype):
    """The block reaches past the end of the context, and several pages further than a round of one draft does."""
    params, prompts = SamplingParams(temperature=0, ignore_eos=True), [[5] * 9, [6, 7]]
    fast = engine(target, make_head("dspark", block_size=40), dtype=dtype, max_model_len=20, num_speculative_tokens=1)
    assert scheduler_of(fast).lookahead == 40
    expected = engine(target, dtype=dtype, max_model_len=20).generate(prompts, params)
    assert [each.token_ids for each in fast.generate(prompts, params)] == [each.token_ids for each in expected]


@pytest.mark.parametrize("vocab_size", [261, 270])
def test_a_markov_head_serves_a_target_with_other_padding(tmp_path, vocab_size):
    target, params = make_target(tmp_path, vocab_size=vocab_size), SamplingParams(temperature=0, max_tokens=6)
    prompt = [5, vocab_size - 1]
    found = engine(target, make_head("dspark"), num_speculative_tokens=2).generate([prompt], params)
    assert found[0].token_ids == engine(target).generate([prompt], params)[0].token_ids


def test_a_new_head_of_a_tied_target_does_not_draft_its_own_input(tmp_path):
    source = ModelSource(make_target(tmp_path, tie_word_embeddings=True))
    teacher = TeacherModel.load(source, torch.float32, torch.device("cpu"))
    recipe = load_recipe(None, {"target": "x", "head_type": "dspark", "head.num_layers": 1})
    objective = build_objective(build_head(plan_head(recipe.head, source)[0]), teacher, recipe.train)
    tokens = torch.randint(3, 259, (1, 40))
    with torch.no_grad():
        objective.initialise(objective.head, recipe.head, teacher, torch.ones(40))
        drafts = objective.draft(TrainBatch(tokens, tokens, *teacher.features(tokens, objective.head.config.taps)), 1)
    assert (drafts[0] == tokens.roll(-1, 1)).float().mean() < 0.2


def test_each_type_has_its_published_defaults(tmp_path):
    sizes = {"num_hidden_layers": 36, "vocab_size": 151936, "eos_token_id": 151645}
    AutoConfig.for_model("qwen3", **sizes).save_pretrained(make_target(tmp_path))
    dflash, dspark = (
        plan_head(load_recipe(None, {"target": "x", "head_type": kind}).head, ModelSource(tmp_path))[0]
        for kind in ("dflash", "dspark")
    )
    assert (dflash.taps, dflash.draft_vocab_size, dflash.mask_token_id) == ([2, 10, 18, 26, 34], None, 151645)
    assert (dflash.block_size, dflash.num_slots, dflash.markov_rank) == (16, 15, 0)
    assert (dspark.block_size, dspark.num_slots, dspark.markov_rank, dspark.confidence_head) == (7, 7, 256, True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"head.block_size": 1}, "room for a draft"),
        ({"head.mask_token_id": 263}, "one of the 263 tokens"),
        ({"head.sliding_window": 4}, "at least block_size"),
        ({"head.layer_types": ["sliding_attention"], "head.sliding_window": None}, "need a sliding_window"),
        ({"head.taps": [0, 3]}, "layers are 0 to 2"),
        ({"head.num_kv_heads": 3}, "multiple of num_kv_heads"),
        ({"head_type": "dflash2"}, "cannot be 'dflash2'"),
    ],
)
def test_bad_settings_are_refused(target, settings, cause):
    with pytest.raises(UserError, match=cause):
        plan_head(load_recipe(None, {"target": target, "head_type": "dflash"} | settings).head, ModelSource(target))


@pytest.mark.parametrize("name", ["dflash-sliding-own-embedding", "dflash-causal-windows-from-anchor", "dspark"])
def test_the_c_kernels_pass_the_trainers_probe(target, teacher, name):
    objective, batch = setup(teacher, name)
    probe = make_probe(objective, batch.tokens[0], batch.features[0], 2)
    served = target_of(engine(target, dtype="float32"))
    assert served.kernels.exact
    assert replay_probe(objective.head, probe, served).drafts < 1e-4


def test_a_trained_head_drafts_alike_on_the_c_kernels(target, trained):
    """The C kernels replay rounds with 8-bit weights. test_drafters.py checks the reference kernels."""
    head, accepted = load_head(trained("dspark").head_path), []
    prompts, params = [[token, 9] for token in range(40, 52)], SamplingParams(temperature=0, max_tokens=24)
    for dtype in ("float32", "float64"):
        fast = engine(target, head, dtype=dtype, num_speculative_tokens=3, tree_nodes=7, max_num_seqs=4)
        fast.generate(prompts, params)
        accepted.append(fast.stats.accepted_tokens)
        assert bool(executor_of(fast).graphs) == (dtype == "float32")
    assert accepted[1] > 50
    assert accepted[0] == pytest.approx(accepted[1], rel=0.05)
