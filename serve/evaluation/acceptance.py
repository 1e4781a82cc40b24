"""Acceptance at a pinned shape, which depends on the head and the prompts alone and so can be measured in batches."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

import torch

from ...base.data.conversations import Dialogue
from ...base.data.turns import Turns
from ...base.errors import UserError
from ...base.stats import Stats
from ...kernels.backends import activated
from ..engine import Engine
from ..loading import Models
from ..options import MAX_DEPTH, EngineOptions
from ..request import Delta, Request
from .estimate import Acceptance, PromptAcceptance
from .job import Trial
from .modes import Decoded
from .prompts import question_of, row_id
from .teacher_forced import CHAIN
from .time_limit import Deadline

GROWTH = 4  # under a deadline, a batch is at most this many times all before it, on which its time is estimated


@dataclass(frozen=True)
class DecodedTurn:
    question: str
    prompt: list[int]
    reply: Decoded


@dataclass
class DecodedDialogue:
    number: int  # from 1
    id: str
    category: str | None
    turns: list[DecodedTurn] = field(default_factory=list)
    problem: str | None = None  # why it ended early

    @property
    def rounds(self) -> Counter[int]:
        return sum((turn.reply.rounds for turn in self.turns), Counter())


def deepest_draft(models: Models) -> int:
    with torch.no_grad(), activated(models.device):
        model = models.draft_model(page_size=1, requests=1)
    return MAX_DEPTH if model is None else model.max_depth


def pinned_options(models: Models, trial: Trial) -> EngineOptions:
    """The user's shape, as far as it is given, and otherwise a chain of 3 without lookup.

    Lookup is on where nothing else drafts, but never shared: that would tie a prompt's result to the other prompts.
    """
    options = trial.options
    depth, nodes = options.num_speculative_tokens, options.tree_nodes
    if isinstance(depth, str):
        depth = min(CHAIN, deepest_draft(models), CHAIN if isinstance(nodes, str) else nodes)
    lookup = bool(trial.flags.get("lookup")) if models.has_draft_model else options.lookup
    return replace(options, num_speculative_tokens=depth, lookup=lookup, shared_lookup=False)


def describe_shape(options: EngineOptions, has_draft_model: bool) -> str:
    depth, nodes = options.num_speculative_tokens, options.tree_nodes if has_draft_model else "auto"
    if depth == 0 or not (has_draft_model or options.lookup):
        return "no drafts"
    if depth == "auto":
        shape = "auto shape" if nodes == "auto" else f"{nodes} drafts, auto depth"
    else:
        shape = f"chain of {depth}" if nodes in ("auto", depth) else f"tree of {nodes} drafts, {depth} deep"
    return f"{shape}, {'with' if options.lookup else 'no'} lookup"


class PinnedRun:
    def __init__(self, models: Models, options: EngineOptions, trial: Trial) -> None:
        self.trial, self.shape = trial, describe_shape(options, models.has_draft_model)
        at_once = max(1, min(options.max_num_seqs, len(trial.dialogues)))
        self.engine = Engine.on(models, replace(options, max_num_seqs=at_once))
        self.dialogues: list[DecodedDialogue] = []

    def measure(self, deadline: Deadline) -> None:
        """Decode as many prompts as fit, in order and at least one, and close the engine.

        A batch always runs to its end, since one that was cut off would leave only the short replies.
        """
        waiting = self.trial.dialogues
        size = 1 if deadline.is_set else len(waiting)
        with self.engine, self.trial.bar(None, "Measuring acceptance", total=len(waiting)) as self._bar:
            while batch := waiting[:size]:
                clock, waiting = Deadline(), waiting[size:]
                self._decode(batch)
                size = int(min(deadline.fitting(clock.spent / len(batch)), GROWTH * len(self.dialogues)))

    def _decode(self, batch: list[Dialogue]) -> None:
        """All first turns together, then all second turns, each after the engine's own reply."""
        ongoing = []
        for number, dialogue in enumerate(batch, len(self.dialogues) + 1):
            self.dialogues.append(DecodedDialogue(number, row_id(dialogue, number), dialogue.category))
            ongoing.append((self.dialogues[-1], Turns(self.engine.tokenizer, dialogue)))
        while ongoing := [(done, turns) for done, turns in ongoing if self._has_turn(done, turns)]:
            self._decode_turn(ongoing)

    def _has_turn(self, done: DecodedDialogue, turns: Turns) -> bool:
        return bool(turns) and not done.problem and len(done.turns) != self.trial.max_turns

    def _decode_turn(self, ongoing: list[tuple[DecodedDialogue, Turns]]) -> None:
        owners: dict[Request, tuple[DecodedDialogue, Turns]] = {}
        for done, turns in ongoing:
            try:
                prompt = turns.prompt()
                owners[self.engine.intake.new_request(prompt, self.trial.measured(done.number))] = done, turns
                done.turns.append(DecodedTurn(question_of(turns, prompt), prompt, Decoded()))
            except UserError as error:
                done.problem = f"prompt {done.number}, turn {len(done.turns) + 1} could not run: {error}"
                self._bar.update()

        def collect(delta: Delta) -> None:
            done, turns = owners[delta.request]
            reply = done.turns[-1].reply
            reply.add(delta)
            if delta.error:
                done.problem = f"prompt {done.number}, turn {len(done.turns)} is truncated: {delta.error}"
            if delta.finish_reason:
                turns.answer(self.engine.tokenizer.decode(reply.output.token_ids, skip_special_tokens=True))
                self._bar.update(not self._has_turn(done, turns))

        self.engine.complete(list(owners), collect)

    @property
    def problems(self) -> list[str]:
        return [done.problem for done in self.dialogues if done.problem]

    def acceptance(self) -> Acceptance | None:
        """None if no prompt ran."""
        prompts, overall = [], Stats(max_depth=self.engine.max_depth)
        for done in self.dialogues:
            if rounds := done.rounds:
                overall.rounds_by_accepted += rounds
                question, accepted = done.turns[0].question, Stats(rounds).accepted_tokens
                prompts.append(
                    PromptAcceptance(done.number, done.id, done.category, question, rounds.total(), accepted)
                )
        return Acceptance.over(prompts, overall.accepted_by_position, self.shape) if prompts else None
