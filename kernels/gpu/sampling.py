"""The sampler and the verifier, in Triton. Each program handles one row, and nothing is sorted."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from ..records import Penalties, Sampling
from ..rows import TreeRows

INF = tl.constexpr(float("inf"))
NODE_BLOCK = 256  # this is enough for the largest tree


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    low, high, position = seed.to(tl.uint32), (seed >> 32).to(tl.uint32), position.to(tl.uint32)
    first = mix(mix(mix(low) ^ high) + position)
    second = mix(mix(mix(position + 0x3C6EF372) ^ low) + high)
    bits = mix(mix(token.to(tl.uint32) ^ first) + second) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))  # -log1p(-u), as Triton has no portable log1p
    return -tl.log(tl.where(u < 2.0**-5, series, -tl.log(1 - u)))


@triton.jit
def load_tile(row: tl.tensor, start: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    token = start + tl.arange(0, BLOCK)
    return token, tl.load(row + token, mask=token < V, other=-INF).to(tl.float32)


@triton.jit
def find_top(row: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the largest logit, counting NaN as +inf, and the first token that has it."""
    best, where = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, V, BLOCK):
        token, x = load_tile(row, start, V, BLOCK)
        x = tl.where(x == x, x, INF)
        best, where = tl.maximum(best, x), tl.where(x > best, token, where)
    top = tl.max(best, 0)
    return top, tl.min(tl.where(best == top, where, V), 0)


@triton.jit
def find_kth(row: tl.tensor, k: tl.tensor, top: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Find the k-th largest logit by bisection. Each pass moves one bound onto a value that the row holds."""
    low, high = tl.full((), -INF, tl.float32), top
    while low < high:
        middle = tl.where(low == -INF, high - 16, low / 2 + high / 2)
        middle = tl.where((middle < high) & (middle >= low), middle, low)
        count = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
        for start in range(0, V, BLOCK):
            _, x = load_tile(row, start, V, BLOCK)
            count += (x > middle).to(tl.int32)
            above = tl.minimum(above, tl.where(x > middle, x, INF))
            below = tl.maximum(below, tl.where(x > middle, -INF, x))
        enough = tl.sum(count, 0) >= k
        low, high = tl.where(enough, tl.min(above, 0), low), tl.where(enough, high, tl.max(below, 0))
    return low


@triton.jit
def masses(
    row: tl.tensor, top: tl.tensor, temperature: tl.tensor, floor: tl.tensor, drawn: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the unnormalised probability of the logits at or above `floor`, and that of those above `drawn`."""
    kept, ahead = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, V, BLOCK):
        _, x = load_tile(row, start, V, BLOCK)
        weight = tl.exp((x - top) / temperature)
        kept += tl.where(x >= floor, weight, 0.0)
        ahead += tl.where(x > drawn, weight, 0.0)
    return tl.sum(kept, 0), tl.sum(ahead, 0)


@triton.jit(do_not_specialize=["nodes"])
def sample_kernel(
    logits: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    seeds: tl.tensor, positions: tl.tensor, tokens: tl.tensor, nodes: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0) // nodes
    row = logits + tl.program_id(0).to(tl.int64) * V
    temperature = tl.load(temperatures + request).to(tl.float32)
    top, choice = find_top(row, V, BLOCK)
    valid = (top > -INF) & (top < INF)
    if valid & (temperature > 0):
        top_k, top_p = tl.load(top_ks + request), tl.load(top_ps + request).to(tl.float32)
        min_p = tl.load(min_ps + request).to(tl.float32)
        seed, position = tl.load(seeds + request), tl.load(positions + tl.program_id(0))
        floor = tl.full((), -INF, tl.float32)
        if (top_k > 0) & (top_k < V):
            floor = find_kth(row, top_k, top, V, BLOCK)
        # If the drawn token is outside the nucleus, so is every token that is no likelier. Drop them and draw again.
        dropped, searching = tl.full((), -INF, tl.float32), valid
        while searching:
            best, where = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
            for start in range(0, V, BLOCK):
                token, x = load_tile(row, start, V, BLOCK)
                scaled = (x - top) / temperature
                allowed = (x >= floor) & (x > dropped) & (tl.exp(scaled) >= min_p)
                noisy = tl.where(allowed, scaled + gumbel(seed, position, token), -INF)
                best, where = tl.maximum(best, noisy), tl.where(noisy > best, token, where)
            choice = tl.min(tl.where(best == tl.max(best, 0), where, V), 0)
            dropped = tl.load(row + choice).to(tl.float32)
            searching = (top_p < 1) & (dropped < top)
            if searching:
                kept, ahead = masses(row, top, temperature, floor, dropped, V, BLOCK)
                searching = ahead >= top_p * kept
    tl.store(tokens + tl.program_id(0), tl.where(valid, choice, -1))


def block_for(width: int) -> int:
    return min(8192, triton.next_power_of_2(width))


def sample(logits: Tensor, sampling: Sampling, positions: Tensor) -> Tensor:
    tokens = positions.new_empty(positions.shape)
    fields = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.seed, positions)
    sample_kernel[(tokens.numel(),)](
        logits.contiguous(), *(field.contiguous() for field in fields), tokens,
        logits.shape[1], logits.shape[2], block_for(logits.shape[2]), num_warps=16,
    )  # fmt: skip
    return tokens


@triton.jit(do_not_specialize=["nodes", "line"])
def penalize_kernel(
    logits: tl.tensor, active: tl.tensor, request_indices: tl.tensor, repetitions: tl.tensor, presences: tl.tensor,
    frequencies: tl.tensor, min_tokens_left: tl.tensor, counts: tl.tensor, bias: tl.tensor, in_prompt: tl.tensor,
    stops: tl.tensor, tokens: tl.tensor, ancestors: tl.tensor, nodes: tl.tensor, line: tl.tensor,
    V: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0) // nodes
    if tl.load(active + request) != 0:
        row = logits + tl.program_id(0).to(tl.int64) * V
        token, x = load_tile(row, tl.program_id(1) * BLOCK, V, BLOCK)
        live, at = token < V, tl.load(request_indices + request) * V + token
        count, depth = tl.load(counts + at, mask=live, other=0), 0
        for step in range(line):
            ancestor = tl.load(ancestors + tl.program_id(0) * line + step)
            count += ((token == tl.load(tokens + request * nodes + ancestor)) & (ancestor != 0)).to(tl.int32)
            depth += (ancestor != 0).to(tl.int32)
        repetition = tl.load(repetitions + request).to(tl.float32)
        x += tl.load(bias + at, mask=live, other=0.0)
        seen = (count > 0) | (tl.load(in_prompt + at, mask=live, other=0) != 0)
        x = tl.where(seen, tl.where(x > 0, x / repetition, x * repetition), x)
        x -= tl.load(frequencies + request).to(tl.float32) * count
        x -= tl.where(count > 0, tl.load(presences + request).to(tl.float32), 0.0)
        too_early = (depth < tl.load(min_tokens_left + request)) & (tl.load(stops + at, mask=live, other=0) != 0)
        tl.store(row + token, tl.where(too_early, -INF, x), mask=live)


def penalize(logits: Tensor, penalties: Penalties, tokens: Tensor, rows: TreeRows) -> None:
    requests, nodes, vocab = logits.shape
    block = block_for(vocab)
    penalize_kernel[(requests * nodes, triton.cdiv(vocab, block))](
        logits, penalties.active, penalties.request_indices, penalties.repetition, penalties.presence,
        penalties.frequency, penalties.min_tokens_left, penalties.counts, penalties.bias, penalties.in_prompt,
        penalties.stops, tokens.contiguous(), rows.ancestors, nodes, rows.ancestors.shape[2], vocab, block,
        num_warps=16,
    )  # fmt: skip


@triton.jit(do_not_specialize=["nodes"])
def mask_logits_kernel(
    logits: tl.tensor, active: tl.tensor, bits: tl.tensor, nodes: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    if tl.load(active + tl.program_id(0) // nodes) != 0:
        row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        word = tl.load(bits + row * ((V + 31) // 32) + token // 32, mask=token < V, other=-1)
        is_ruled_out = ((word >> (token % 32)) & 1) == 0
        tl.store(logits + row * V + token, tl.full((BLOCK,), -INF, tl.float32), mask=is_ruled_out)


def mask_logits(logits: Tensor, active: Tensor, bits: Tensor) -> None:
    requests, nodes, vocab = logits.shape
    block = block_for(vocab)
    mask_logits_kernel[(requests * nodes, triton.cdiv(vocab, block))](
        logits, active, bits, nodes, vocab, block, num_warps=16
    )


@triton.jit
def log_normalizer_kernel(logits: tl.tensor, out: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * V
    top, _ = find_top(row, V, BLOCK)
    total, _ = masses(row, top, 1.0, -INF, INF, V, BLOCK)
    tl.store(out + tl.program_id(0), top + tl.log(total))


def log_normalizer(logits: Tensor) -> Tensor:
    out = logits.new_empty(len(logits))
    log_normalizer_kernel[(len(logits),)](
        logits.contiguous(), out, logits.shape[1], block_for(logits.shape[1]), num_warps=16
    )
    return out


@triton.jit(do_not_specialize=["nodes", "line"])
def follow_matches_kernel(
    tokens: tl.tensor, parents: tl.tensor, sampled: tl.tensor, forced: tl.tensor, paths: tl.tensor, counts: tl.tensor,
    nodes: tl.tensor, line: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request, node = tl.program_id(0), tl.arange(0, BLOCK)
    is_draft = (node > 0) & (node < nodes)
    held = tl.load(tokens + request * nodes + node, mask=is_draft, other=0)
    above = tl.load(parents + request * nodes + node, mask=is_draft, other=-1)
    current, count = 0, 0
    tl.store(paths + request * line, 0)
    for depth in range(line - 1):
        override = tl.load(forced + request * line + depth)
        wanted = tl.where(override < 0, tl.load(sampled + request * nodes + current), override)
        child = tl.min(tl.where((above == current) & (held == wanted), node, BLOCK), 0)
        found = (child < BLOCK) & (count == depth)
        current, count = tl.where(found, child, current), count + found.to(tl.int32)
        tl.store(paths + request * line + depth + 1, current)
    tl.store(counts + request, count)


def follow_matches(tokens: Tensor, parents: Tensor, sampled: Tensor, forced: Tensor) -> tuple[Tensor, Tensor]:
    paths, counts = forced.new_empty(forced.shape), forced.new_empty(len(forced))
    follow_matches_kernel[(len(tokens),)](
        tokens.contiguous(), parents.contiguous(), sampled.contiguous(), forced.contiguous(), paths, counts,
        tokens.shape[1], forced.shape[1], NODE_BLOCK, num_warps=1,
    )  # fmt: skip
    return paths, counts
