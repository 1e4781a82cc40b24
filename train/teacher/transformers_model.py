"""The frozen transformers model that the head learns from. Any causal LM will do."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UserError
from ...base.hardware import without_cudnn_attention
from ...base.models.architecture import FINAL, run_for_features
from ...base.models.source import ModelSource

# How the target's weights are split: over the ranks by ZeRO-3, over this process's GPUs, or not at all.
Sharding = Literal["ranks", "devices"] | None


class TeacherModel:
    def __init__(self, model: Any, device: torch.device, gathered: Any = contextlib.nullcontext) -> None:
        """`gathered(parameters)` is a context in which sharded parameters are whole."""
        self.model, self.device = model, device
        self._output = model.get_output_embeddings()
        embedding, bias = model.get_input_embeddings(), getattr(self._output, "bias", None)
        sharded = gathered is not contextlib.nullcontext  # then the whole tensors last only as long as the context
        with gathered(list({*embedding.parameters(), *self._output.parameters()})):
            self.embedding = embedding.weight.detach().to(device, copy=sharded)
            self.weight = self._output.weight.detach().to(device, copy=sharded)
            self.bias = None if bias is None else bias.detach().to(device, copy=sharded)
        # Some families cap or scale their logits after the output layer.
        self._cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        self._scale = 1.0
        self._scale = self._measure_logit_scale()

    def _measure_logit_scale(self) -> float:
        """Families name this factor in many ways, so it is fitted to the model's own logits by least squares."""
        _, final, last_logits = run_for_features(self.model, torch.arange(4, device=self.device)[None], [FINAL])
        ours, theirs = self.logits(final[0, -1:]), last_logits.float()
        if ours.shape != theirs.shape or torch.allclose(ours, theirs, rtol=0.02, atol=0.02):
            return 1.0
        return float((ours * theirs).sum() / ours.square().sum())

    @staticmethod
    def load(source: ModelSource, dtype: torch.dtype, device: torch.device, sharding: Sharding = None) -> TeacherModel:
        if sharding == "ranks":
            return _shard_over_ranks(source, dtype, device)
        if sharding == "devices":
            return TeacherModel(source.load_transformers(dtype, device_map="auto"), device)
        try:
            return TeacherModel(source.load_transformers(dtype, device_map={"": device}), device)
        except torch.OutOfMemoryError:
            raise UserError(f"{source.name} does not fit on {device}. Set train.shard_target=true.") from None

    def features(self, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """For `tokens` [B, T], padded on the right: the taps [B, T, taps * H] and the final states [B, T, H]."""
        with without_cudnn_attention():
            return run_for_features(self.model, tokens, taps)[:2]

    def logits(self, final: Tensor, rows: tuple[Tensor, Tensor | None] | None = None) -> Tensor:
        """Float32 logits, over the whole vocabulary or over `rows` from `output_rows`."""
        logits = F.linear(final, *(rows or (self.weight, self.bias))).float()
        if self._cap:
            logits = (logits / self._cap).tanh() * self._cap
        return logits if self._scale == 1 else logits * self._scale

    def output_rows(self, token_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.weight[token_ids], None if self.bias is None else self.bias[token_ids]


def _shard_over_ranks(source: ModelSource, dtype: torch.dtype, device: torch.device) -> TeacherModel:
    """The teacher gets a ZeRO-3 engine of its own, whichever stage trains the head."""
    import deepspeed
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    config = {
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16},
    }
    # While this object lives, transformers splits each tensor as it loads.
    splitting = HfDeepSpeedConfig(config) if source.can_shard_while_loading else None
    try:
        model = source.load_transformers(dtype)
    finally:
        del splitting
        unset_hf_deepspeed_config()
    engine = deepspeed.initialize(model=model, config=config)[0]
    return TeacherModel(engine.module.eval(), device, deepspeed.zero.GatheredParameters)


Teacher = TeacherModel  # TEMPORARY
