"""Does this head fit this target? The target corrects bad drafts, so the output would never tell."""

from __future__ import annotations

import logging
import shlex

import torch
import torch.nn.functional as F

from ..base.errors import UserError
from ..base.source import ModelSource
from ..heads.config import HeadConfig
from ..heads.modules import Probe
from ..kernels.rows import CausalRows
from .batch import Batch, Layout, pack
from .drafters.grow import Frontier
from .drafters.heads import HeadDrafter
from .drafters.protocol import Observed
from .runner import Runner
from .tree import PLAIN

logger = logging.getLogger(__name__)

# Limits on the features' relative error and on the drafts' mean error in logprob (benchmarks/tolerances.py).
FULL_PRECISION_LIMITS = (0.005, 0.005)
HALF_PRECISION_LIMITS = (0.1, 0.1)


def check_fit(name: str, head: HeadConfig, source: ModelSource) -> None:
    """What can be told without loading any weights."""
    target = source.config.get_text_config()
    trained_for = f" ({head.target})" if head.target else ""
    taps = head.taps_for(target.num_hidden_layers)
    if head.feature_size != target.hidden_size:
        problem = (
            f"was trained for hidden size {head.feature_size}{trained_for}, but the target has {target.hidden_size}"
        )
    elif head.hidden_size != target.hidden_size and not (head.own_embedding and head.draft_vocab_size):
        problem = f"has width {head.hidden_size} and no embedding or output layer of its own to match"
    elif max(taps) > target.num_hidden_layers:
        problem = f"taps layer {max(taps)}{trained_for}, but the target has {target.num_hidden_layers} layers"
    elif head.tokenizer_fingerprint not in (None, source.tokenizer_fingerprint):
        problem = f"was trained with another tokenizer{trained_for}"
    elif (
        head.vocab_size
        and head.vocab_size != target.vocab_size
        and not 0 <= head.vocab_size - len(source.tokenizer) <= 1024
    ):
        problem = f"was trained for {head.vocab_size} tokens{trained_for}, but the target has {target.vocab_size}"
    else:
        return
    raise UserError(f"{name} {problem}.\nTrain one for it: train-head --target {shlex.quote(source.name)}")


def replay_probe(runner: Runner, probe: Probe) -> tuple[float, float, float]:
    """The features' error, the drafts' error, and how often the first draft is the target's choice.

    Replaces the runner's KV caches.
    """
    target, drafter, device = runner.target, runner.drafter, runner.target.device
    assert isinstance(drafter, HeadDrafter)
    tokens = probe.tokens[: len(target.angles)].to(device).clamp(0, target.vocab_size - 1)
    count = len(tokens) - 1
    layout = Layout(1, count // runner.page_size + 1, PLAIN)
    runner.allocate(layout.pages)
    batch = Batch(layout, pack(layout, [], [], runner.spare_seat).to(device))
    batch.tables[0] = torch.arange(layout.pages)
    hidden, features = target(tokens, CausalRows.build(batch.tables, [0], [count + 1], runner.page_size), drafter.taps)
    assert features is not None
    drafted = []
    for row in range(count):
        rows, here, root = (
            CausalRows.build(batch.tables, [row], [1], runner.page_size),
            slice(row, row + 1),
            tokens[row + 1, None],
        )
        drafter.observe(Observed(rows, tokens[here], root, features[here], rows.starts[:1], batch.seats))
        batch.prefix.fill_(row + 1)
        drafted.append(drafter.step(batch, Frontier.at(root))[0][0, 0].float().log_softmax(-1))
    logprobs = torch.stack(drafted)
    expected = probe.features[:count].float()
    found = features[:count].unflatten(1, (len(drafter.taps), -1))[:, :, : expected.shape[2]].float().cpu()
    feature_error = (F.pairwise_distance(found, expected) / expected.norm(dim=2)).nanmedian(0).values.max()
    draft_error = (logprobs.cpu().gather(1, probe.draft_ids[:count]) - probe.draft_logprobs[:count]).abs().mean()
    agreement = (drafter.token_ids[logprobs.argmax(1)] == target.logits(hidden[1:]).argmax(1)).float().mean()
    return float(feature_error), float(draft_error), float(agreement)


def self_check(name: str, runner: Runner, config: HeadConfig, probe: Probe, source: ModelSource) -> None:
    feature_error, draft_error, agreement = replay_probe(runner, probe)
    rough = probe.half_precision or runner.target.dtype.itemsize == 2
    feature_limit, draft_limit = HALF_PRECISION_LIMITS if rough else FULL_PRECISION_LIMITS
    if feature_error <= feature_limit and draft_error <= draft_limit:
        return
    if source.fingerprint is None or config.target_fingerprint != source.fingerprint:
        logger.warning(
            "warning: %s was trained on other weights than those of %s. The output is unaffected. On the head's probe, "
            "first-position acceptance is now %.0f%%.\nRefresh it: train-head --target %s head.init_from=%s",
            name, source.name, 100 * agreement, shlex.quote(source.name), shlex.quote(name),
        )  # fmt: skip
        return
    if not feature_error <= feature_limit:
        cause = f"the features differ by {feature_error:.0%}, so the taps {runner.drafter.taps} or the target's config"
    else:
        cause = f"its logprobs differ by {draft_error:.3f}, so its rotary settings, norm flags, weights or dtype"
    raise UserError(
        f"{name} failed its self-check: {cause} are not those it was trained with.\n"
        "Drop --taps and --rope-theta, and restore any config.json that was edited."
    )
