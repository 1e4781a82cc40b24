"""Targets and heads with published models' shapes and random weights. Nothing is downloaded, and no weight is saved."""

from __future__ import annotations

import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness  # noqa: F401  (this puts tests/support on the path)
import torch
from families import family_config
from tiny import make_tokenizer
from transformers import AutoConfig

from drafthead.heads.block import DSparkConfig, default_block_taps
from drafthead.heads.eagle import Eagle3Config
from drafthead.heads.modules import Head, build_head
from drafthead.serve.loading import Models
from drafthead.serve.options import EngineOptions

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256,
}  # fmt: skip
# These two have 12 of Qwen3-30B-A3B's 48 layers and 16 of Qwen3.5-9B's 32, so that they load in time.
QWEN3_MOE = {
    "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 12, "num_attention_heads": 32,
    "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": True,
}  # fmt: skip
QWEN3_5 = {
    "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 16, "num_attention_heads": 16,
    "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 248320, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
TARGETS = {  # each with its family, its sizes and its quantization
    "dense": ("llama", LLAMA_8B, None),
    "int8": ("llama", LLAMA_8B, "int8"),
    "fp8": ("llama", LLAMA_8B, "fp8"),
    "moe": ("qwen3_moe", QWEN3_MOE, None),
    "hybrid": ("qwen3_5_text", QWEN3_5, None),
}
MAX_POSITIONS = 20480


@dataclass(frozen=True)
class RandomTensor:
    """Takes the place of a tensor on disk, so that the engine loads it as it would load a checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = DTYPE

    def read(self) -> torch.Tensor:
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(self.name.encode()))
        values = torch.empty(self.shape, dtype=self.dtype, device=DEVICE)
        return values.normal_(float(len(self.shape) == 1), 0.02, generator=generator).cpu()


def target_config(name: str, tiny: bool, layers: int | None = None) -> Any:
    family, sizes, _ = TARGETS[name]
    if tiny:  # real tokenizers also have fewer tokens than their models have logits
        return family_config(family, max_position_embeddings=512, vocab_size=300)
    settings = {"max_position_embeddings": MAX_POSITIONS, "tie_word_embeddings": False, "pad_token_id": None}
    return AutoConfig.for_model(
        family, **sizes | settings | {"num_hidden_layers": layers or sizes["num_hidden_layers"]}
    )


def _head_sizes(config: Any) -> dict[str, int]:
    return {
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "intermediate_size": config.intermediate_size,
        "num_q_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
    }


def eagle_head(config: Any) -> Head:
    sizes = _head_sizes(config) | {"draft_vocab_size": min(32000, config.vocab_size)}
    layers = config.num_hidden_layers
    with DEVICE:
        return build_head(Eagle3Config(**sizes, taps=[0, layers // 2, layers - 1], norm_before_fc=True))


def block_head(config: Any) -> Head:
    """Return a DSpark head of the published shape: five layers, and the whole vocabulary."""
    block = DSparkConfig(
        **_head_sizes(config), taps=default_block_taps(config.num_hidden_layers, 5), layer_types=["full_attention"] * 5,
        block_size=7, sample_from_anchor=True, mask_token_id=0, markov_rank=256,
    )  # fmt: skip
    with DEVICE:
        return build_head(block).to(DTYPE)


def load(name: str, folder: Path, tiny: bool, layers: int | None = None) -> Models:
    """Load a target and an EAGLE-3 head."""
    config, folder = target_config(name, tiny, layers), Path(tempfile.mkdtemp(dir=folder))
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    options = EngineOptions(dtype=str(DTYPE).removeprefix("torch."), quantization=TARGETS[name][2])
    models = Models(folder, eagle_head(config).to(DTYPE), None, options)
    source = models.source
    source._tensors = {key: RandomTensor(key, tuple(x.shape)) for key, x in source.skeleton.state_dict().items()}
    source.fingerprint = None
    _ = models.target
    return models
