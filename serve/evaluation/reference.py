"""The reference: greedy decoding by transformers, and the judge that compares other replies with it.

transformers shares no code with the engine, which makes it an independent check. It answers every prompt before the
engine loads, so that the target is never in memory twice.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...base.hardware import exceeds, release_memory, without_cudnn_attention
from ...base.models.source import ModelSource
from ..loading import Models
from ..request import Request
from ..transformers_replies import generate_replies
from .job import EvalJob
from .prompts import Exchange, PromptTurn
from .results import IDENTICAL, MISMATCH, NEAR_TIE, Agreement, Divergence
from .settings import EvalSettings

KEPT_LOGPROBS = 512  # per position; any other token counts as infinitely less likely
LARGEST_GAP = 1e9  # stands for a gap that is infinite or NaN, which JSON cannot hold
# transformers gets every generation setting of the checkpoint except these, so one that the engine ignores shows as a
# mismatch. These would make the search other than greedy, set its length, or change only how transformers runs.
NOT_FOR_GREEDY = {
    "do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff",
    "num_beams", "num_beam_groups", "num_return_sequences", "early_stopping", "length_penalty", "diversity_penalty",
    "penalty_alpha", "dola_layers", "constraints", "force_words_ids",
    "max_length", "max_new_tokens", "max_time",
    "use_mtp", "prompt_lookup_num_tokens", "assistant_early_exit",
    "cache_implementation", "cache_config", "compile_config", "output_attentions", "output_hidden_states",
    "output_logits", "_from_model_config", "transformers_version",
}  # fmt: skip


@dataclass(frozen=True)
class ReferenceReply:
    """A greedy reply of T tokens, with the likeliest tokens at each position after penalties and biases."""

    tokens: list[int]
    top_logprobs: Tensor  # [T, KEPT_LOGPROBS], best first
    top_ids: Tensor  # [T, KEPT_LOGPROBS]
    seconds: float

    def logprob(self, index: int, token: int) -> float:
        found = self.top_logprobs[index][self.top_ids[index] == token]
        return float(found) if len(found) else -math.inf

    def near_ties(self, tolerance: float) -> set[tuple[int, int]]:
        """Return each position and token whose logprob is within `tolerance` of the reference's choice."""
        is_near = self.top_logprobs >= self.top_logprobs[:, :1] - tolerance
        return set(zip(is_near.nonzero()[:, 0].tolist(), self.top_ids[is_near].tolist()))


@dataclass(frozen=True)
class Answers:
    """Everything that the reference generated."""

    exchanges: list[Exchange[ReferenceReply]]

    @property
    def turns(self) -> list[tuple[PromptTurn, ReferenceReply]]:
        return [turn for exchange in self.exchanges for turn in exchange.turns]

    @property
    def tokens_per_second(self) -> dict[str, float]:
        """Return the reference's entry among a report's speeds. It has none if no prompt ran."""
        tokens = sum(len(reply.tokens) for _, reply in self.turns)
        return {"transformers": tokens / sum(reply.seconds for _, reply in self.turns)} if tokens else {}


def ask_reference(job: EvalJob, models: Models) -> Answers:
    """Load transformers' model, have it answer the prompts, and free it."""
    reference, intake, settings = Reference(job, models), job.intake(models), job.settings

    def generate(tokens: int) -> int:
        return len(reference.reply(intake.new_request([0], replace(job.greedy, max_tokens=tokens))).tokens)

    generate(1)  # the first call is slow, and must not count in the reference's speed
    own_limits = [row.request.fields.get("max_tokens", 0) for row in job.prompts if row.request]
    asked = max([settings.max_tokens, *own_limits])
    affordable = job.limit.tokens_to_compare(asked, generate)
    longest = affordable if affordable < asked else None
    max_turns = settings.max_turns if affordable >= settings.max_tokens else 1  # no turn can follow a shortened reply
    exchanges = []
    with job.progress_bar("Asking transformers", job.limit.prompts_to_compare(job.prompts), len(job.prompts)) as bar:
        for number, dialogue in enumerate(bar, 1):
            exchange = Exchange[ReferenceReply](number, dialogue, intake, max_turns)
            while exchange.next_request(job.measured_params(number), longest):
                reply = reference.reply(exchange.asked.greedy(), has_own_settings=dialogue.request is not None)
                exchange.answer(reply, reply.tokens)
            exchanges.append(exchange)
    del reference.model
    release_memory()
    return Answers(exchanges)


def load_where_it_fits(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    """Load transformers' model on `device`. If it is too large, spread it over all GPUs and the host's memory."""
    if device.type != "cpu" and exceeds(source.skeleton.num_parameters() * dtype.itemsize, device):
        return source.load_transformers(dtype, device_map="auto")
    return source.load_transformers(dtype).to(device)


class Reference:
    """A transformers model that answers the engine's prompts greedily, under the target's generation settings."""

    def __init__(self, job: EvalJob, models: Models) -> None:
        from transformers import GenerationConfig

        self.model = load_where_it_fits(job.reference or models.source, models.dtype, models.device)
        self._tokenizer, settings = models.source.tokenizer, models.source.generation_config
        is_as_stored = job.options.generation_config == "auto" and not job.options.override_generation_config
        if not settings and is_as_stored and job.reference is None:  # transformers then finds them in config.json
            settings = self.model.generation_config.to_diff_dict()
        self._settings = {
            key: value for key, value in settings.items() if key not in NOT_FOR_GREEDY and value is not None
        }
        self.model.generation_config = GenerationConfig()  # or transformers would fill in what was just left out

    def reply(self, request: Request, has_own_settings: bool = False) -> ReferenceReply:
        """Answer a greedy request. transformers cannot express most of a row's own settings, so we apply those."""
        started = time.perf_counter()
        with without_cudnn_attention():
            if has_own_settings:
                (tokens,), scores = generate_replies(self.model, self._tokenizer, [request], keep_scores=True)
            else:
                ids = torch.tensor([request.prompt], device=self.model.device)
                config, penalties = self._config(request), _penalties(self._settings, len(request.prompt))
                result = self.model.generate(
                    ids, config, penalties, attention_mask=torch.ones_like(ids), tokenizer=self._tokenizer
                )
                tokens, scores = result.sequences[0, ids.shape[1] :].tolist(), result.scores
        seconds = time.perf_counter() - started
        logprobs = torch.cat(list(scores)[: len(tokens)]).log_softmax(-1)
        top_logprobs, top_ids = logprobs.topk(min(KEPT_LOGPROBS, logprobs.shape[1]))
        return ReferenceReply(tokens, top_logprobs.cpu(), top_ids.int().cpu(), seconds)

    def _config(self, request: Request) -> Any:
        """Return the settings for one reply. Only its length and the tokenizer's EOS come from the engine's request."""
        from transformers import GenerationConfig

        settings = dict(self._settings)
        configured_eos = settings.get("eos_token_id", [])
        eos_ids = {*request.stop_ids, *([configured_eos] if isinstance(configured_eos, int) else configured_eos)}
        if "repetition_penalty" in settings:  # transformers refuses an integer
            settings["repetition_penalty"] = float(settings["repetition_penalty"])
        longest = {"min_new_tokens": request.max_tokens, "min_length": len(request.prompt) + request.max_tokens}
        settings |= {name: min(settings[name], limit) for name, limit in longest.items() if name in settings}
        settings |= {"max_new_tokens": request.max_tokens, "eos_token_id": sorted(eos_ids) or None, "pad_token_id": 0}
        settings |= {"do_sample": False, "use_cache": True, "output_scores": True, "return_dict_in_generate": True}
        return GenerationConfig(**settings)


def _penalties(settings: Mapping[str, Any], prompt_length: int) -> Any:
    """Return logits processors for OpenAI's two penalties, which a checkpoint may set and transformers lacks."""
    from transformers import LogitsProcessorList

    presence, frequency = settings.get("presence_penalty", 0), settings.get("frequency_penalty", 0)

    def penalize(ids: Tensor, scores: Tensor) -> Tensor:
        counts = ids[0, prompt_length:].bincount(minlength=scores.shape[1]).to(scores.device)
        return scores - presence * (counts > 0) - frequency * counts

    return LogitsProcessorList([penalize] if presence or frequency else [])


class Judge:
    """Compares the greedy replies of the engine or a server with the reference's, and keeps the tally."""

    def __init__(self, tokenizer: Any, settings: EvalSettings, replay: Callable[[PromptTurn], str]) -> None:
        """`replay` returns the command that evaluates one prompt again."""
        assert settings.tolerance is not None
        self.tokenizer, self.replay = tokenizer, replay
        self.tolerance, self.injection = settings.tolerance, bool(settings.injection)
        self._statuses: dict[int, set[str]] = defaultdict(set)  # those of each prompt's turns
        self._divergences: list[Divergence] = []
        self._compared_tokens = 0
        self._problems: list[str] = []

    def compare(
        self,
        turn: PromptTurn,
        expected: ReferenceReply,
        differences: dict[int, int],
        length: int,
        error: str | None = None,
        can_inject: bool = True,
    ) -> str:
        """Return the status of a reply of `length` tokens. `differences` maps positions to its unexpected tokens."""
        found = [self._divergence(turn, expected, position, token) for position, token in differences.items()]
        is_compared_whole = (self.injection and can_inject) or not found
        self._divergences += found
        self._compared_tokens += length if is_compared_whole else min(differences) + 1
        if error or (is_compared_whole and length != len(expected.tokens)):
            cause = error or f"{length} tokens against the reference's {len(expected.tokens)}"
            return self.reject(turn, f"is truncated: {cause}")
        status = IDENTICAL if not found else NEAR_TIE if all(each.near_tie for each in found) else MISMATCH
        self._statuses[turn.prompt].add(status)
        return status

    def reject(self, turn: PromptTurn, problem: str) -> str:
        """Count the turn as a mismatch, whatever its tokens are, and return that status."""
        self._problems.append(f"{turn} {problem}")
        self._statuses[turn.prompt].add(MISMATCH)
        return MISMATCH

    def conclude(self, answers: Answers, identical_to_plain: int = 0) -> tuple[Agreement, list[str]]:
        """Return the report's section and the problems. Each prompt counts with the status of its worst turn."""
        prompts: Counter[str] = Counter()
        for exchange in answers.exchanges:
            statuses = {MISMATCH} if exchange.problem else self._statuses[exchange.number]
            prompts[max(statuses, key=[IDENTICAL, NEAR_TIE, MISMATCH].index, default=MISMATCH)] += 1
        problems = self._problems + [exchange.problem for exchange in answers.exchanges if exchange.problem]
        if not self._compared_tokens:
            problems.append("nothing was compared.")
        agreement = Agreement(
            num_prompts=len(answers.exchanges),
            identical=prompts[IDENTICAL],
            near_ties=prompts[NEAR_TIE],
            mismatches=prompts[MISMATCH],
            identical_to_plain=identical_to_plain,
            compared_tokens=self._compared_tokens,
            injections=len(self._divergences) if self.injection else 0,
            largest_gap=max((divergence.gap for divergence in self._divergences), default=0.0),
            divergences=self._divergences,
        )
        return agreement, problems

    def _divergence(self, turn: PromptTurn, expected: ReferenceReply, position: int, token: int) -> Divergence:
        wanted = expected.tokens[position]
        wanted_logprob, logprob = expected.logprob(position, wanted), expected.logprob(position, token)
        gap = wanted_logprob - logprob
        return Divergence(
            prompt=turn.prompt,
            turn=turn.number,
            position=position,
            reference_token=wanted,
            token=token,
            reference_text=self.tokenizer.decode([wanted]),
            text=self.tokenizer.decode([token]),
            reference_probability=math.exp(wanted_logprob),
            probability=math.exp(logprob),
            gap=gap if gap < LARGEST_GAP else LARGEST_GAP,
            near_tie=gap <= self.tolerance,
            replay=self.replay(turn),
        )


def first_difference(tokens: Sequence[int], expected: Sequence[int]) -> int | None:
    """Return the first position at which two replies differ, or None if one is a prefix of the other."""
    return next((at for at, (token, wanted) in enumerate(zip(tokens, expected)) if token != wanted), None)
