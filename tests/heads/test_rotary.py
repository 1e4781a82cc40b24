"""Our rotary tables are bit for bit those of transformers' Llama."""

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from drafthead.heads.rotary import rotary_table

STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 256}
SCALINGS = {
    "default": {},
    "linear": {"factor": 2.0},
    "llama3": STRETCHED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": STRETCHED,
}


@pytest.mark.parametrize("rope_type", SCALINGS)
@pytest.mark.parametrize(("head_dim", "theta"), [(10, 300.0), (64, 100000), (128, 5e5)])
def test_a_table_equals_that_of_transformers(rope_type, head_dim, theta):
    parameters = {"rope_type": rope_type, "rope_theta": theta} | SCALINGS[rope_type]
    config = LlamaConfig(head_dim=head_dim, rope_parameters=dict(parameters), max_position_embeddings=1024)
    cos, sin = LlamaRotaryEmbedding(config)(torch.empty(0), torch.arange(1001)[None])
    sin[..., : head_dim // 2] *= -1
    assert torch.equal(rotary_table(parameters, head_dim, 1024, 1001)[:, 0], torch.stack((cos[0], sin[0]), 1))
