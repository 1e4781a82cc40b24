"""The frozen target in transformers. It can be any causal language model.

Training always takes the target's logits and embedding from here. Text and features come from here too when the engine
cannot provide them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...base.errors import UserError
from ...base.hardware import without_cudnn_attention
from ...base.models.architecture import measure_output_scaling, run_for_features, text_decoder
from ...base.models.source import ModelSource
from ...serve.transformers_replies import generate_replies
from ..data.examples import up_to_eos
from ..data.excerpts import Excerpts
from ..data.generation import NO_REQUESTS, Keep, OwnRequests, TextGenerator, generation_failure
from ..data.shards import example_lengths, usable_examples
from .features import INFERENCE_TOKENS, FeatureCache, Text, compute_rows, group_by_length, rows_at
from .narrow_weights import keep_narrow

# The target's weights are split over the ranks by ZeRO-3, over one process's GPUs, or not at all.
Sharding = Literal["ranks", "devices"] | None
GENERATION_BATCH = 16


class TeacherModel:
    def __init__(self, model: Any, device: torch.device, gathered: Any = contextlib.nullcontext) -> None:
        """Wrap a loaded model. `gathered(parameters)` is a context in which sharded parameters are whole."""
        self.model, self.device = model, device
        output, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        bias = getattr(output, "bias", None)
        sharded = gathered is not contextlib.nullcontext  # Gathered tensors last only as long as the context.
        with gathered(list({*embedding.parameters(), *output.parameters()})):
            self.embedding = embedding.weight.detach().to(device, copy=sharded)
            self.weight = output.weight.detach().to(device, copy=sharded)
            self.bias = None if bias is None else bias.detach().to(device, copy=sharded)
        self.logit_scale, self._cap = self._measure_logit_scaling()

    @torch.no_grad()
    def _measure_logit_scaling(self) -> tuple[float, float]:
        """Return the scale and the cap that follow the output layer. The engine measures them in the same way."""
        with self.device, without_cudnn_attention():
            scaling = measure_output_scaling(self.model, text_decoder(self.model))
        return scaling.logit_scale, scaling.cap

    @staticmethod
    def load(
        source: ModelSource, dtype: torch.dtype, device: torch.device, sharding: Sharding = None, narrow: bool = False
    ) -> TeacherModel:
        """Load the target. With `narrow`, which needs an unsharded one, its quantized matrices stay quantized."""
        if sharding == "ranks":
            return _shard_over_ranks(source, dtype, device)
        if sharding == "devices":
            return TeacherModel(source.load_transformers(dtype, device_map="auto"), device)
        try:
            model = (source.load_unrounded if narrow else source.load_transformers)(dtype, device_map={"": device})
            if narrow:
                keep_narrow(model, source)
            return TeacherModel(model, device)
        except torch.OutOfMemoryError:
            raise UserError(f"{source.name} does not fit on {device}. Set train.shard_target=true.") from None

    def logits(self, final: Tensor, rows: tuple[Tensor, Tensor | None] | None = None) -> Tensor:
        """Return float32 logits over the whole vocabulary, or over the `rows` that `output_rows` selected."""
        return self.scale_and_cap(F.linear(final, *(rows or (self.weight, self.bias))).float())

    def scale_and_cap(self, logits: Tensor) -> Tensor:
        """Do to the output layer's result what the target's family does, which for most families is nothing."""
        if self._cap:
            return (logits * (self.logit_scale / self._cap)).tanh() * self._cap
        return logits if self.logit_scale == 1 else logits * self.logit_scale

    def output_rows(self, token_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output layer's weight and bias for these tokens."""
        return self.weight[token_ids], None if self.bias is None else self.bias[token_ids]

    def features(self, tokens: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the taps [B, T, taps * H] and the final states [B, T, H] of `tokens` [B, T], padded on the right."""
        with without_cudnn_attention():
            return run_for_features(self.model, tokens, taps)[:2]

    def compute_features(self, texts: Sequence[Text], taps: Sequence[int]) -> list[Tensor]:
        tokens = pad_sequence([torch.tensor(text) for text in texts], batch_first=True).to(self.device)
        tapped, final = self.features(tokens, taps[:-1] or taps)
        padded = torch.cat((tapped, final), -1) if len(taps) > 1 else final
        return [rows[: len(text)] for rows, text in zip(padded, texts)]

    def compute_excerpt(self, text: Text, taps: Sequence[int], positions: np.ndarray) -> Tensor:
        """Run the text in chunks, so that only its KV is held whole. A recurrent model takes one pass."""
        from transformers import DynamicCache

        model, end = self.model, int(positions[-1]) + 1
        if end <= INFERENCE_TOKENS or not _has_only_kv(model):
            return rows_at(self.compute_features([text[:end]], taps)[0], positions)
        cache, tokens, parts = DynamicCache(config=model.config), torch.tensor([text[:end]], device=self.device), []
        for start in range(0, end, INFERENCE_TOKENS):
            with without_cudnn_attention():
                chunk = tokens[:, start : start + INFERENCE_TOKENS]
                tapped, final, _ = run_for_features(model, chunk, taps[:-1] or taps, cache)
            parts.append(rows_at(torch.cat((tapped, final), -1)[0] if len(taps) > 1 else final[0], positions, start))
        return torch.cat(parts)

    def fill_cache(self, cache: FeatureCache, dataset: Any, excerpts: Excerpts, advance: Callable[[int], Any]) -> None:
        """Run the texts in fixed groups. Their bits depend on the batch, and a resumed run must get the same ones."""
        lengths = example_lengths(dataset)
        for group in group_by_length(usable_examples(lengths), lengths):
            examples = dataset[group]
            wanted = list(zip(examples["tokens"], map(excerpts.positions, examples["marks"])))
            for (text, positions), rows in zip(wanted, compute_rows(self, wanted, cache.taps)):
                cache.put(text, rows, positions)
            advance(len(group))

    def generator(self, source: ModelSource) -> TextGenerator:
        return functools.partial(self._generate, source=source)

    def _generate(
        self,
        prompts: list[list[int]],
        seeds: list[int],
        limits: list[int],
        *,
        temperature: float,
        tick: Callable[[], Any],
        keep: Keep | None = None,
        own: OwnRequests = NO_REQUESTS,
        source: ModelSource,
    ) -> list[list[int]]:
        replies: dict[int, list[int]] = {}
        eos = source.eos_token_ids
        kinds = [
            (index in own, own[index].request.max_tokens if index in own else limit)
            for index, limit in enumerate(limits)
        ]
        waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        while waiting:
            # The rows of a batch share one limit, so that padding never carries a row past the model's last position.
            has_own_settings, limit = kind = kinds[waiting[0]]
            group = [index for index in waiting[:GENERATION_BATCH] if kinds[index] == kind]
            waiting = [index for index in waiting if index not in group]
            if has_own_settings:
                rows = generate_replies(self.model, source.tokenizer, [own[index].request for index in group]).replies
            else:
                torch.manual_seed(seeds[group[0]])
                padded = self._generate_batch([prompts[index] for index in group], limit, temperature, eos)
                rows = [up_to_eos(row, eos) for row in padded]
            for index, row in zip(group, rows):
                replies[index] = row
                if keep:
                    keep(index, replies[index])
                tick()
        return [replies[index] for index in range(len(prompts))]

    def _generate_batch(
        self, prompts: list[list[int]], limit: int, temperature: float, eos: frozenset[int]
    ) -> list[list[int]]:
        """Return the new tokens of one batch. A row that ends early is padded."""
        from transformers import GenerationConfig, LogitsProcessorList

        width = max(map(len, prompts))
        padded = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=self.device)
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        # Otherwise generate() would fill in beams, min_p, banned tokens and so on from the model's own config.
        own_config = self.model.generation_config
        self.model.generation_config = GenerationConfig()
        try:
            rows = self.model.generate(
                padded.clamp(min=0),
                attention_mask=(padded >= 0).long(),
                max_new_tokens=limit,
                eos_token_id=list(eos) or None,
                pad_token_id=min(eos, default=0),
                logits_processor=LogitsProcessorList([_check_logits]),
                **sampling,
            )
        finally:
            self.model.generation_config = own_config
        return rows[:, width:].tolist()


def _has_only_kv(model: Any) -> bool:
    """Return whether the model can continue a text from keys and values alone. Recurrent layers have a convolution."""
    is_built_in = type(model).__module__.startswith("transformers.")
    takes_cache = "past_key_values" in inspect.signature(model.forward).parameters
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    only_attends = layer_types <= {"full_attention", "sliding_attention"}
    has_convolution = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    return is_built_in and takes_cache and only_attends and not has_convolution


def _check_logits(_tokens: Tensor, logits: Tensor) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise generation_failure("the target's logits hold NaN or infinity; float16 may have overflowed.")
    return logits


def _shard_over_ranks(source: ModelSource, dtype: torch.dtype, device: torch.device) -> TeacherModel:
    """Load the target into a ZeRO-3 engine of its own, whichever ZeRO stage trains the head."""
    import deepspeed
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    config = {
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16},
    }
    if source.can_shard_while_loading:
        source.check_tensors(dtype)
    # As long as this object is alive, transformers splits each tensor as it loads it.
    splitting = HfDeepSpeedConfig(config) if source.can_shard_while_loading else None
    try:
        model = source.load_transformers(dtype)
    finally:
        del splitting
        unset_hf_deepspeed_config()
    engine = deepspeed.initialize(model=model, config=config)[0]
    return TeacherModel(engine.module.eval(), device, deepspeed.zero.GatheredParameters)
