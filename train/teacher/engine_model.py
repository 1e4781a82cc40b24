"""The target in our own engine, as a source of text and features.

The engine has a text's features as a by-product of generating it, and can otherwise get them from a prefill. With exact
kernels both give the same bits, so the size of the cache changes a run's speed and never its weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.rows import CausalRows
from ...serve.core import EngineCore
from ...serve.loading import Models
from ...serve.options import EngineOptions
from ...serve.params import SamplingParams
from ...serve.request import Request
from ...serve.startup import keeping_features
from ...serve.targets.recurrence import Recurrence
from ..data.excerpts import WHOLE_UP_TO, Excerpts
from ..data.generation import OnReply, OwnRequest, ReplyOrder, ReplyStream, TextGenerator, generation_failure
from ..data.shards import example_lengths
from ..recipe import Recipe
from .features import INFERENCE_TOKENS, FeatureCache, Positions, Text, rows_at

CPU_DRAFTING_BATCH = 2  # In a larger batch a CPU has no idle arithmetic with which to verify drafts.
REFILLS_PER_BATCH = 16  # New prompts join once one in this many of the replies has ended.
PREFILL_TEXTS = 4
PREFILL_PAGE_TOKENS = 4  # Texts share a prefix by whole pages, so small pages share more of it.


class EngineModel:
    """The engine's copy of the target's weights. Each generator and each prefill starts an engine that shares them."""

    def __init__(self, recipe: Recipe, device: torch.device, max_length: int) -> None:
        """Load the weights, or raise `UnservableError` if the engine cannot run them."""
        self.device, self._data, self._max_length = device, recipe.data, max_length
        self._options = EngineOptions(
            num_speculative_tokens=0,
            dtype=recipe.dtype,
            quantization=recipe.quantization or recipe.data.quantization,
            device=str(device),
            max_model_len=max_length,
            max_num_seqs=recipe.data.max_num_seqs,
            trust_remote_code=recipe.trust_remote_code,
            generation_config="vllm",  # A head learns the raw distribution, so only the model's EOS tokens apply.
        )
        self.models = Models(recipe.target, None, None, self._options)
        self._hidden_size = self.models.target.hidden_size
        self.exact = self.models.exact
        self.has_quantized_inputs = self.models.precision.is_reduced

    def generator(self, cache: FeatureCache | None = None, kept_tokens: int | None = None) -> TextGenerator:
        """Start an engine that generates text, and puts the features of each text's last `kept_tokens` in `cache`."""
        data, options = self._data, self._options
        batch_size = min(data.max_num_seqs, data.num_samples or data.max_num_seqs)
        drafting_may_pay = self.device.type != "cpu" or batch_size <= CPU_DRAFTING_BATCH
        if self.exact and drafting_may_pay:  # With exact kernels, n-gram drafts cannot change the text.
            options = replace(options, num_speculative_tokens="auto")
        if cache is None or not cache.store.room:
            return EngineGenerator(EngineCore(self.models, options))
        keep = functools.partial(cache.put_ending, kept_tokens)
        return EngineGenerator(EngineCore(self.models, options, keeping_features(cache.taps, keep)))

    def compute_features(self, texts: Sequence[Text], taps: Sequence[int]) -> list[Tensor]:
        return [self.models.features(text[:-1], taps) for text in texts]

    @torch.no_grad()
    def compute_excerpt(self, text: Text, taps: Sequence[int], positions: np.ndarray) -> Tensor:
        """Run the text in chunks on a single page, so that only its KV is held whole."""
        target, device = self.models.target, self.device
        tokens = torch.tensor(text[: min(int(positions[-1]) + 1, len(text) - 1)], device=device)
        kv = target.kv_shape.empty(len(tokens), target.precision.kv_cache, device)
        state = target.recurrent_shape and target.recurrent_shape.empty(1, target.dtype, device)
        parts = []
        for start in range(0, len(tokens), INFERENCE_TOKENS):
            chunk = tokens[start : start + INFERENCE_TOKENS]
            rows = CausalRows.build(tokens.new_zeros(1, 1), [start], [len(chunk)], page_size=len(tokens))
            _, features = target(chunk, rows, kv, taps, state and Recurrence(state, rows, tokens.new_zeros(1)))
            assert features is not None
            parts.append(rows_at(features, positions, start))
        return torch.cat(parts)

    def fill_cache(self, cache: FeatureCache, dataset: Any, excerpts: Excerpts, advance: Callable[[int], Any]) -> None:
        """Prefill the texts that generation did not cache. The prefix cache runs a shared system prompt only once."""
        wanted: dict[tuple[int, ...], Positions] = {}

        def keep(text: list[int], rows: Tensor) -> None:
            positions = wanted[tuple(text)]
            cache.put(text, rows_at(rows, positions), positions)

        longest = int(example_lengths(dataset).max())
        pool_tokens = longest + PREFILL_TEXTS * min(self._max_length, INFERENCE_TOKENS)
        options = replace(self._options, block_size=PREFILL_PAGE_TOKENS, kv_cache_tokens=pool_tokens)
        engine = functools.cache(lambda: EngineCore(self.models, options, keeping_features(cache.taps, keep)))
        bytes_per_token = len(cache.taps) * self._hidden_size * torch.float32.itemsize
        for rows in dataset.iter(PREFILL_TEXTS):
            if cache.store.room < bytes_per_token * min(WHOLE_UP_TO, *map(len, rows["tokens"])):
                break  # Whatever room is left fills up in the first epoch.
            examples = zip(rows["tokens"], map(excerpts.positions, rows["marks"]))
            wanted = {tuple(text): own for text, own in examples if len(text) > 1 and not cache.holds(text, own)}
            needed = sum(len(text if own is None else own) for text, own in wanted.items())
            if wanted and needed * bytes_per_token <= cache.store.room:
                engine().prefill(list(wanted))
            advance(len(rows["tokens"]))


class EngineGenerator(ReplyStream):
    """Runs all its prompts through one engine together."""

    def __init__(self, engine: EngineCore) -> None:
        self.engine = engine
        self._open: dict[Request, tuple[list[int], OnReply]] = {}  # each request's tokens so far, and their receiver
        self._ended_since_reset = 0

    def add(self, order: ReplyOrder, own: OwnRequest | None, on_reply: OnReply) -> None:
        params = SamplingParams(temperature=order.temperature, seed=order.seed, max_tokens=order.limit)
        request = own.request if own else self.engine.intake.new_request(order.prompt, params)
        self._open[request] = [], on_reply
        self.engine.add(request)

    def advance(self) -> None:
        """Wait for several replies, so that the prompts that replace them share one prefill."""
        wanted, ended = max(1, len(self._open) // REFILLS_PER_BATCH), list[tuple[list[int], OnReply]]()
        try:
            while len(ended) < wanted:
                for delta in self.engine.step():
                    if delta.error:
                        raise generation_failure(delta.error)
                    self._open[delta.request][0].extend(delta.token_ids)
                    if delta.finish_reason:
                        ended.append(self._open.pop(delta.request))
                # By now a sample's next turn has taken its cached pages. Those of finished samples waste memory.
                if self._ended_since_reset >= self.engine.options.max_num_seqs:
                    self.engine.reset_caches()
                    self._ended_since_reset = 0
        finally:  # After an error or a signal, too, the replies that have ended are kept.
            self._ended_since_reset += len(ended)
            for reply, on_reply in ended:
                on_reply(reply)
