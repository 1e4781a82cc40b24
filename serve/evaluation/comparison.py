"""Running each prompt through every arm, and judging the differences."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable

from ..scheduling.stats import Stats
from .arms import Arms, Case, Decoded
from .reference import AnsweredDialogue, AnsweredTurn
from .report import Divergence, Reply, Report, acceptance_fields

STATUSES = ("identical", "near-tie", "mismatch")


class Comparison:
    def __init__(
        self, report: Report, arms: Arms, tolerance: float, injection: bool, replay: Callable[[list[int]], str]
    ) -> None:
        self.report, self.arms = report, arms
        self.tolerance, self.injection, self.replay = tolerance, injection, replay
        self.tokenizer = arms.models.source.tokenizer
        self.cases: list[Case] = []
        self._rounds: dict[str | None, Counter[int]] = defaultdict(Counter)
        self._tokens: Counter[str] = Counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def add(self, dialogue: AnsweredDialogue) -> None:
        """A prompt's status is that of its worst turn."""
        report = self.report
        report.num_prompts += 1
        results = [self._turn(turn, number, dialogue.category) for number, turn in enumerate(dialogue.turns, 1)]
        if dialogue.failure:
            where = f"prompt {report.num_prompts}, turn {len(results) + 1}"
            report.problems.append(f"{where} could not run: {dialogue.failure}")
            results.append(("mismatch", False))
        worst = max((status for status, _ in results), key=STATUSES.index, default="mismatch")
        report.identical += worst == "identical"
        report.near_ties += worst == "near-tie"
        report.mismatches += worst == "mismatch"
        report.identical_to_plain += all(like_plain for _, like_plain in results)

    def _turn(self, turn: AnsweredTurn, number: int, category: str | None) -> tuple[str, bool]:
        """The turn's status, and whether it equals plain decoding."""
        report, expected = self.report, turn.reply
        where = f"prompt {report.num_prompts}, turn {number}"
        decoded = self._run_arms(turn)
        ours, plain, output = decoded["speculative"], decoded["plain"], decoded["speculative"].output
        self._rounds[category] += ours.rounds

        differences = self._differences(ours, expected.tokens)
        found = [self._divergence(turn, number, at, token) for at, token in differences.items()]
        compared_whole = self.injection or not found
        report.divergences += found
        report.injections += len(ours.overridden)
        report.compared_tokens += len(output.token_ids) if compared_whole else min(differences) + 1
        status = "mismatch" if not all(item.near_tie for item in found) else "near-tie" if found else "identical"

        if output.error or (compared_whole and len(output.token_ids) != len(expected.tokens)):
            cause = output.error or f"{len(output.token_ids)} tokens against the reference's {len(expected.tokens)}"
            report.problems.append(f"{where} is truncated: {cause}")
            status = "mismatch"

        # An exact engine must equal its own plain decoding. Any other may differ from it at near-ties.
        like_plain = output == plain.output and ours.overridden == plain.overridden
        excused = expected.near_ties(self.tolerance)
        if not like_plain and (self.arms.exact or not set(plain.overridden.items()) <= excused):
            report.problems.append(f"{where} differs from plain decoding. Replay: {self.replay(turn.prompt)}")
            status = "mismatch"
        if self.arms.exact and self.injection:
            excused &= set(differences.items())
        self.cases.append(Case(turn.prompt, expected.tokens, excused))
        report.replies.append(
            Reply(report.num_prompts, number, category, turn.question, status, output.pieces, output.sources)
        )
        return status, like_plain

    def _run_arms(self, turn: AnsweredTurn) -> dict[str, Decoded]:
        self._tokens["transformers"] += len(turn.reply.tokens)
        self._seconds["transformers"] += turn.reply.seconds
        names, decoded = list(self.arms.engines), {}
        forced = turn.reply.tokens if self.injection else []
        first = len(self.cases) % len(names)  # each arm takes its turn at going first
        for name in names[first:] + names[:first]:
            (decoded[name],), seconds = self.arms.run(self.arms.engines[name], [turn.prompt], forced=[forced])
            self._tokens[name] += len(decoded[name].output.token_ids)
            self._seconds[name] += seconds
        return decoded

    def _differences(self, ours: Decoded, expected: list[int]) -> dict[int, int]:
        """Our token at each position where it is not the reference's."""
        if self.injection:
            return ours.overridden
        for at, (token, wanted) in enumerate(zip(ours.output.token_ids, expected)):
            if token != wanted:
                return {at: token}  # from here on, the two replies have nothing to do with each other
        return {}

    def _divergence(self, turn: AnsweredTurn, number: int, at: int, token: int) -> Divergence:
        expected, wanted = turn.reply, turn.reply.tokens[at]
        gap = expected.gap(at, token)
        gap = gap if gap < 1e9 else 1e9  # JSON has no NaN or infinity
        return Divergence(
            prompt=self.report.num_prompts,
            turn=number,
            position=at,
            reference_token=wanted,
            token=token,
            reference_text=self.tokenizer.decode([wanted]),
            text=self.tokenizer.decode([token]),
            reference_probability=math.exp(expected.logprob(at, wanted)),
            probability=math.exp(expected.logprob(at, token)),
            gap=gap,
            near_tie=gap <= self.tolerance,
            replay=self.replay(turn.prompt),
        )

    def finish(self) -> None:
        report, depth = self.report, self.arms.engines["speculative"].stats.max_depth
        overall = Stats(sum(self._rounds.values(), Counter()), max_depth=depth)
        report.mean_acceptance_length, report.acceptance_by_position = (
            overall.mean_acceptance_length,
            overall.acceptance_by_position,
        )
        report.by_category = {
            name: acceptance_fields(Stats(rounds, max_depth=depth)) for name, rounds in self._rounds.items() if name
        }
        report.largest_gap = max((divergence.gap for divergence in report.divergences), default=0.0)
        if self._tokens["plain"]:
            report.tokens_per_second = {
                arm: self._tokens[arm] / self._seconds[arm] for arm in ("transformers", *self.arms.engines)
            }
            report.speedup = report.tokens_per_second["speculative"] / report.tokens_per_second["plain"]
        if not report.compared_tokens:
            report.problems.append("nothing was compared.")
        report.passed = (
            not report.mismatches and not report.problems and all(check["passed"] for check in report.checks.values())
        )
