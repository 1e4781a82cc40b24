"""Python wrappers for the C kernels that grow trees, sample and verify, which are in trees.c and sampling.c."""

from __future__ import annotations

from torch import Tensor

from ..records import Candidates, DraftStep, NgramDrafts, Penalties, Sampling
from ..rows import TreeRows
from .calls import Struct, call, launch


def place_tree(tables: Tensor, prefix: Tensor, parents: Tensor, first: int, depth: int, page_size: int) -> TreeRows:
    requests, nodes = parents.shape
    ancestors = parents.new_empty(requests, nodes - first, depth + 1)
    positions, slots = (parents.new_empty(requests * (nodes - first)) for _ in range(2))
    call(
        "place_tree", tables, tables.shape[1], page_size, prefix, parents, requests, nodes, first, depth + 1,
        ancestors, positions, slots,
    )  # fmt: skip
    return TreeRows(tables, prefix, positions, slots, page_size, ancestors)


def add_children(
    candidates: Candidates, step: DraftStep, ngram_drafts: NgramDrafts, sampling: Sampling, prefix: Tensor
) -> None:
    (requests, rows, columns), beam = step.logits.shape, step.expanded.shape[1]
    launch(
        "add_children", requests * rows, _candidates_struct(candidates), step.depth, step.expanded,
        beam, beam // rows, step.fan, step.logits, columns, step.token_ids, _sampling_struct(sampling), prefix,
        ngram_drafts.tokens, ngram_drafts.hit_rates, ngram_drafts.tokens.shape[1], step.ngram_depth,
    )  # fmt: skip


def choose_nodes(candidates: Candidates, depths: range, count: int, first_number: int) -> tuple[Tensor, Tensor, Tensor]:
    requests, width = candidates.tokens.shape[0], candidates.width
    chosen, tokens, parents = (candidates.tokens.new_empty(requests, count) for _ in range(3))
    call(
        "choose_nodes", _candidates_struct(candidates), requests, depths.start * width, depths.stop * width, count,
        first_number, chosen, tokens, parents,
    )  # fmt: skip
    return chosen, tokens, parents


def penalize(logits: Tensor, penalties: Penalties, tokens: Tensor, rows: TreeRows) -> None:
    requests, nodes, vocab = logits.shape
    settings = Struct(*vars(penalties).values())
    path_length = rows.ancestors.shape[2]
    launch("penalize", requests * nodes, logits, nodes, vocab, settings, tokens, rows.ancestors, path_length)


def mask_logits(logits: Tensor, active: Tensor, bits: Tensor) -> None:
    requests, nodes, vocab = logits.shape
    launch("mask_logits", requests * nodes, logits, nodes, vocab, active, bits)


def sample(logits: Tensor, sampling: Sampling, positions: Tensor) -> Tensor:
    requests, nodes, vocab = logits.shape
    tokens = positions.new_empty(requests, nodes)
    launch("sample", requests * nodes, logits, nodes, vocab, _sampling_struct(sampling), positions, tokens)
    return tokens


def log_normalizer(logits: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape[0])
    call("log_normalizer", logits, *logits.shape, out)
    return out


def follow_matches(tokens: Tensor, parents: Tensor, sampled: Tensor, forced: Tensor) -> tuple[Tensor, Tensor]:
    paths, counts = forced.new_empty(forced.shape), forced.new_empty(forced.shape[0])
    call("follow_matches", tokens, parents, sampled, forced, *tokens.shape, forced.shape[1], paths, counts)
    return paths, counts


def _candidates_struct(candidates: Candidates) -> Struct:
    tensors = (candidates.chances, candidates.tokens, candidates.parents, candidates.numbers)
    return Struct(*tensors, candidates.depths, candidates.width)


def _sampling_struct(sampling: Sampling) -> Struct:
    return Struct(sampling.temperature, sampling.top_p, sampling.min_p, sampling.top_k, sampling.seed)
