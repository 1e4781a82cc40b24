"""Starts the attention of a new EAGLE-3 head as a circuit that copies from the text.

Replies repeat much of their prompt and of themselves. One layer can use that, but takes far more text to discover how
than a short run has. Row t holds the features of token t and the embedding of token t + 1, and predicts token t + 2:

    tokens     the  red  fox  ran  ...  the  red
    row 1           red  fox                         its key is "the red", and its value is "fox"
    last row                            the  red     its query is "the red", so it attends to row 1 and drafts "fox"

Two thirds of the KV heads start like that, and each carries a part of the value. The others attend to their own row,
which is the only way for the newest token to reach the MLP. Training is free to change all of it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ...heads.eagle import Eagle3Head
from ..data.batches import Batches
from ..data.examples import IGNORED

SAMPLE_TOKENS = 6000  # The features of about this many tokens show how to read a token from them.
MOST_VOCABULARY_ROWS = 8192
MATCH_SCORE, OWN_ROW_SCORE = 6.9, 6.5  # the attention scores of a row with the same token, and of the row itself
COPY_STRENGTH = 0.3  # the typical norm of a column of o_proj that carries a copied token
RANDOM_SHARE = 0.3  # The copying heads keep this much of their random queries and keys.
MIXED_DIRECTIONS = 4  # A token's code mixes this many times head_dim of the embedding's main directions.


@torch.no_grad()
def start_copying(head: Eagle3Head, embedding: Tensor, batches: Batches) -> None:
    """Overwrite parts of `fc` and of the first layer's attention. `embedding` [V, H] is the target's."""
    config, layer = head.config, head.layer
    assert head.token_ids is not None and head.lm_head is not None
    width, head_dim, kv_heads = config.hidden_size, config.head_dim, config.num_kv_heads
    rows = slice(None, None, -(-len(head.token_ids) // MOST_VOCABULARY_ROWS))
    vocabulary = _normed(embedding[head.token_ids[rows]])
    directions = _main_directions(vocabulary)
    copying_heads = kv_heads - kv_heads // 3

    def new_code(size: int) -> Tensor:
        """Return a random map [size, H] from an embedding to channels of unit variance."""
        main = directions[: MIXED_DIRECTIONS * head_dim]
        return torch.nn.init.orthogonal_(torch.empty(size, len(main))).to(main) @ main

    def value_part(index: int) -> Tensor:
        return directions[torch.arange(index * head_dim, (index + 1) * head_dim) % len(directions)]

    # The first channels of the state get the codes of token t and token t - 1.
    token_code = new_code(max(1, min(head_dim, width) * 7 // 16))
    size, earlier_size = len(token_code), len(token_code) * 6 // 7  # 28 and 24 of 64 channels
    state_rms = _write_codes_to_state(head, embedding, token_code, earlier_size, batches)
    from_state = state_rms * torch.eye(2 * width, device=embedding.device)[width : width + size + earlier_size]
    query = torch.cat((F.pad(token_code, (0, width)), from_state[:earlier_size]))  # tokens t + 1 and t

    # Each weight is viewed by KV head, and the circuit uses the first query head of each.
    queries = layer.q_proj.weight.view(kv_heads, -1, head_dim, 2 * width)[:, 0]
    keys, values = (each.weight.view(kv_heads, head_dim, 2 * width) for each in (layer.k_proj, layer.v_proj))
    outputs = layer.o_proj.weight.view(width, kv_heads, -1, head_dim)[:, :, 0]
    channels, gain = _slowest_channels(head_dim)[: len(query)], (MATCH_SCORE * head_dim**0.5 / size) ** 0.5
    for weight, matching in ((queries, query), (keys, from_state)):
        weight[:copying_heads] *= RANDOM_SHARE
        weight[:copying_heads, channels] += gain * matching
    copied = torch.cat([value_part(index) for index in range(copying_heads)])
    values[:copying_heads] = F.pad(copied, (0, width)).view(copying_heads, head_dim, -1)
    to_output = _raising_own_logit(vocabulary @ copied.T, head.lm_head.weight[rows])
    outputs[:, :copying_heads] = to_output.view(width, copying_heads, head_dim)
    head.norm.weight.fill_(head.norm.weight.max())  # The copied token needs all channels alike.

    for index in range(copying_heads, kv_heads):
        keys[index, :, :width] = (OWN_ROW_SCORE / head_dim**0.5) ** 0.5 * new_code(head_dim)
        queries[index] = keys[index]
        values[index] = F.pad(value_part(index - copying_heads), (0, width))


def _normed(embeddings: Tensor) -> Tensor:
    return F.rms_norm(embeddings.float(), embeddings.shape[-1:])


def _main_directions(vocabulary: Tensor) -> Tensor:
    """Return the principal directions [H - 1, H] of the embeddings, largest first, each scaled to unit variance.

    The layers have no bias with which to subtract the mean, so the mean's direction is left out.
    """
    mean = F.normalize(vocabulary.mean(0), dim=0)
    centred = vocabulary - torch.outer(vocabulary @ mean, mean)
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
    return (directions / variances.clamp(min=1e-3).sqrt()).T[1:].flip(0)


def _slowest_channels(head_dim: int) -> Tensor:
    """Return an attention head's channels, starting with those that the rotary embedding turns the least."""
    return torch.arange(head_dim).view(2, -1).flip(1).T.flatten()


def _write_codes_to_state(
    head: Eagle3Head, embedding: Tensor, code: Tensor, earlier_size: int, batches: Batches
) -> float:
    """Fit the first rows of `fc` so that they read the last two tokens' codes from the shallowest tap.

    Return the root mean square of the state, which the layer's norm divides by.
    """
    features, codes = [], []
    for index in batches.training.tolist():
        batch = batches.load([index])
        own = F.normalize(_normed(embedding[batch.tokens[0]]) @ code.T, dim=-1) * len(code) ** 0.5
        is_used = batch.marks[0, 1:] != IGNORED
        features.append(head.normed_features(batch.features[0, :-1][is_used].float()))
        codes.append(torch.cat((own, own.roll(1, 0)[:, :earlier_size]), 1)[:-1][is_used])
        if sum(map(len, codes)) >= SAMPLE_TOKENS:
            break
    inputs, wanted, config = torch.cat(features), torch.cat(codes), head.config
    assert config.taps is not None
    first = config.taps.index(min(config.taps)) * config.feature_size
    shallowest = slice(first, first + config.feature_size)
    tap = inputs[:, shallowest]
    head.fc.weight[: wanted.shape[1]] = 0
    head.fc.weight[: wanted.shape[1], shallowest] = _ridge_solve(tap, tap.T @ wanted).T
    return float(head.fc(inputs).square().mean().sqrt())


def _raising_own_logit(values: Tensor, output_rows: Tensor) -> Tensor:
    """Return a map [H, C] from a token's value [V, C] to a state in which its own output row [V, H] scores highest."""
    centred = output_rows - output_rows.mean(0)
    mapping = _ridge_solve(centred, centred.T @ values)
    return mapping * COPY_STRENGTH / mapping.norm(dim=0).median().clamp(min=1e-12)


def _ridge_solve(inputs: Tensor, products: Tensor, damping: float = 0.05) -> Tensor:
    """Return the weights of a ridge regression, given its `inputs` [N, C] and their `products` with the targets."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(damping * gram.diagonal().mean() + 1e-12)
    return torch.linalg.solve(gram, products)
