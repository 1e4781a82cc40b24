"""The sampler and the verifier, in PyTorch.

A sample is the argmax of logits / temperature + Gumbel noise. The noise is a hash of (seed, position, token id), so
a request draws the same token at a position, regardless of which node, batch or round computes it.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from ..records import NO_TOKEN, Penalties, Sampling
from ..rows import TreeRows

SAMPLED_CELLS = 2**22  # the most logits that get their noise at once, unless a single request has more


def _mix(x: Tensor) -> Tensor:
    """Apply MurmurHash3's 32-bit finaliser. int32 arithmetic wraps, and the masks make the shifts unsigned."""
    x = (x ^ (x >> 16 & 0xFFFF)).mul_(0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13 & 0x7FFFF)).mul_(0xC2B2AE35 - 2**32)
    return x ^ (x >> 16 & 0xFFFF)


def gumbel(seed: Tensor, position: Tensor, token: Tensor) -> Tensor:
    """Return standard Gumbel noise in float32. The arguments are broadcast against each other."""
    first = _mix(_mix(_mix(seed.int()) ^ (seed >> 32).int()) + position.int())
    second = _mix(_mix(_mix(position.int() + 0x3C6EF372) ^ seed.int()) + (seed >> 32).int())
    bits = _mix(_mix(token.int() ^ first).add_(second)) & 0x7FFFFFFF
    # The largest noise comes from small uniform numbers, where float32 has the finest resolution.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def penalize(logits: Tensor, penalties: Penalties, tokens: Tensor, rows: TreeRows) -> None:
    """Apply penalties and biases to `logits` [B, N, V], as if each node's ancestors in `tokens` [B, N] were emitted."""
    for request in penalties.active.nonzero()[:, 0].tolist():
        index, ancestors = penalties.request_indices[request], rows.ancestors[request]
        repetition, presence, frequency = (
            factor[request].to(logits.dtype)
            for factor in (penalties.repetition, penalties.presence, penalties.frequency)
        )
        is_draft = ancestors != 0  # the root has been counted already
        counts = penalties.counts[index].repeat(len(ancestors), 1)
        counts.scatter_add_(1, tokens[request][ancestors], is_draft.int())
        biased = logits[request] + penalties.bias[index]
        seen = (counts > 0) | penalties.in_prompt[index]
        scaled = torch.where(seen, torch.where(biased > 0, biased / repetition, biased * repetition), biased)
        lowered = scaled - frequency * counts - presence * (counts > 0)
        too_early = is_draft.sum(1) < penalties.min_tokens_left[request]
        logits[request] = lowered.masked_fill(too_early[:, None] & penalties.stops[index], -torch.inf)


def mask_logits(logits: Tensor, active: Tensor, bits: Tensor) -> None:
    """Set each of `logits` [B, N, V] whose bit is 0 to -inf, in the requests that are `active` [B].

    `bits` is int32, [B, N, V / 32] rounded up. Token t has bit t % 32 of word t // 32.
    """
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    for request in active.nonzero()[:, 0].tolist():
        allowed = (bits[request, :, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[2]]
        logits[request].masked_fill_(allowed == 0, -torch.inf)


def sample(logits: Tensor, sampling: Sampling, positions: Tensor) -> Tensor:
    """Draw a token [B, N] from `logits` [B, N, V] for `positions` [B, N].

    Filters apply in transformers' order: temperature, top-k, top-p, min-p. Tokens tied at a threshold all stay.
    """
    top = logits.amax(-1)
    tokens = logits.argmax(-1)
    valid = top.isfinite()
    settings = zip(
        *(field.tolist() for field in (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p))
    )
    alike = defaultdict(list)  # requests with the same settings are sampled together
    for request, own in enumerate(settings):
        alike[own].append(request)
    for (temperature, top_k, top_p, min_p), requests in alike.items():
        if temperature > 0:
            token_ids = torch.arange(logits.shape[-1], device=logits.device)
            for some in tokens.new_tensor(requests).split(max(1, SAMPLED_CELLS // logits[0].numel())):
                scaled = (logits[some] - top[some, :, None]) / temperature
                noisy = scaled + gumbel(sampling.seed[some, None, None], positions[some, :, None], token_ids)
                drawn = _draw(scaled.flatten(0, 1), noisy.flatten(0, 1), top_k, top_p, min_p)
                tokens[some] = drawn.view(len(some), -1)
    return tokens.where(valid, NO_TOKEN)


def _draw(scaled: Tensor, noisy: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    if 0 < top_k < scaled.shape[-1]:
        scaled = scaled.masked_fill(scaled < scaled.topk(top_k).values[:, -1:], -torch.inf)
    if top_p == 1 and not top_k and not min_p:
        return noisy.argmax(-1)
    weights = scaled.exp()
    noisy = noisy.masked_fill((weights < min_p) | scaled.isneginf(), -torch.inf)
    budget = top_p * weights.sum(-1, keepdim=True) if top_p < 1 else torch.inf
    # If the drawn token is outside the nucleus, so is every token that is no likelier. Drop them and draw again.
    while True:
        tokens = noisy.argmax(-1, keepdim=True)
        drawn = scaled.gather(1, tokens)
        outside = ((weights * (scaled > drawn)).sum(-1, keepdim=True) >= budget) & (drawn < 0)
        if not outside.any():
            return tokens[:, 0]
        noisy.masked_fill_(outside & (scaled <= drawn), -torch.inf)


def log_normalizer(logits: Tensor) -> Tensor:
    """Return log(sum(exp(logits))) for each row of `logits` [T, V]."""
    return logits.logsumexp(-1)


def follow_matches(tokens: Tensor, parents: Tensor, sampled: Tensor, forced: Tensor) -> tuple[Tensor, Tensor]:
    """Walk down from the root while a child holds the token sampled at its parent.

    `tokens`, `parents` and `sampled` are [B, N]. `forced` [B, K + 1] replaces the sample at each depth where it is
    not negative. Return the path's nodes [B, K + 1], padded with the last one, and the number of accepted drafts [B].
    """
    paths, counts = [], []
    for held, above, drawn, overrides in zip(tokens.tolist(), parents.tolist(), sampled.tolist(), forced.tolist()):
        children = {(above[node], held[node]): node for node in range(len(held) - 1, 0, -1)}
        path = [0]
        for override in overrides[:-1]:
            child = children.get((path[-1], drawn[path[-1]] if override < 0 else override))
            if child is None:
                break
            path.append(child)
        counts.append(len(path) - 1)
        paths.append(path + path[-1:] * (len(overrides) - len(path)))
    return tokens.new_tensor(paths), tokens.new_tensor(counts)
