"""The self-check: the engine must reproduce what the trainer computed for the head's probe.

The target corrects every bad draft, so a head that runs wrongly would never show in the output.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ....base.errors import UserError
from ....base.models.source import ModelSource
from ....base.models.weights import ROUNDINGS
from ....heads.modules import Head, Probe
from ....kernels.rows import CausalRows
from ...targets.protocol import Target, run_from_start
from .heads import serve_head
from .on_known_text import KnownTextDrafter

logger = logging.getLogger(__name__)

# Each pair limits the features' relative error and the drafts' mean error in logprob. benchmarks/tolerances.py
# measures these errors.
FULL_PRECISION_LIMITS = (0.005, 0.005)
HALF_PRECISION_LIMITS = (0.1, 0.1)


class ProbeErrors(NamedTuple):
    features: float  # the median relative error of the worst tap
    drafts: float  # the mean error in logprob at the worst depth


def replay_probe(head: Head, probe: Probe, target: Target) -> ProbeErrors:
    """Run the probe's text through the engine's target and head, without quantizing the head's weights."""
    text = probe.tokens.long().clamp(0, target.vocab_size - 1)
    tokens = text[: target.max_positions].to(target.device)
    count, page_size = len(tokens) - 1, len(tokens) + head.config.lookahead  # one page holds everything
    model = serve_head(head, target, page_size, 1, rounded=False)
    rows = CausalRows.build(tokens.new_zeros(1, 1), [0], [len(tokens)], page_size)
    _, features = run_from_start(target, tokens, rows, model.taps)
    assert features is not None
    drafting = KnownTextDrafter(model, tokens, features, page_size)
    ids, logprobs = (x.view(len(x), -1, x.shape[-1]).cpu() for x in (probe.draft_ids, probe.draft_logprobs))
    depth = min(ids.shape[1], model.max_depth)
    draft_errors = []
    for root in range(1, len(tokens)):
        path = text.roll(-root - 1)[torch.arange(depth - 1) % len(text)].tolist()  # it wraps, as in training
        drafted = drafting.logits_along(root, path).float().log_softmax(-1)
        probed = drafted.gather(1, ids[root - 1, :depth].to(target.device)).cpu()
        draft_errors.append(probed - logprobs[root - 1, :depth])
    worst_depth = torch.stack(draft_errors).abs().mean((0, 2)).max()

    expected = probe.features[:count].float()  # [T, taps, the first few channels]
    found = features[:count].unflatten(1, (len(model.taps), -1))[:, :, : expected.shape[2]].float().cpu()
    relative_errors = F.pairwise_distance(found, expected) / expected.norm(dim=2)
    worst_tap = relative_errors.nanmedian(0).values.max()
    return ProbeErrors(float(worst_tap), float(worst_depth))


def self_check(name: str, head: Head, target: Target, source: ModelSource) -> str | None:
    """Refuse a head that fails on the target it was trained on, and warn if it fails on a target with other weights.

    Return that warning, for a report to repeat. Heads from other tools have no probe, and always pass.
    """
    config, probe = head.config, head.probe
    if probe is None:
        return None
    feature_error, draft_error = replay_probe(head, probe, target)
    # A head that was trained on a quantized target may be drafting for the original.
    was_trained_quantized = config.target_quantization in ROUNDINGS
    is_low_precision = probe.half_precision or target.precision.is_reduced or was_trained_quantized
    feature_limit, draft_limit = HALF_PRECISION_LIMITS if is_low_precision else FULL_PRECISION_LIMITS
    if feature_error <= feature_limit and draft_error <= draft_limit:
        return None
    if source.fingerprint is None or config.target_fingerprint != source.fingerprint:
        return _warn_of_other_weights(name, source)
    if not feature_error <= feature_limit:
        taps = config.taps_for(target.num_layers)
        cause = f"the features differ by {feature_error:.0%}, so the taps {taps} or the target's config"
    else:
        cause = f"its logprobs differ by {draft_error:.3f}, so its rotary settings, norm flags, weights or dtype"
    raise UserError(
        f"{name} failed its self-check: {cause} are not those it was trained with.\n"
        "Drop --taps and --rope-theta, and restore any config.json that was edited."
    )


def _warn_of_other_weights(name: str, source: ModelSource) -> str:
    """Log and return the warning. It gives no verdict on the head, since the probe is too short to predict one."""
    warning = (
        f"{name} was trained on other weights than those of {source.name}. The output is unaffected, but fewer drafts "
        "may be accepted."
    )
    logger.warning("warning: %s eval-head with --prompts measures how many, on your own text.", warning)
    return warning
