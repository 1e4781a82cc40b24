"""Running each prompt through every arm of the engine: the differences, and the speeds."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...base.stats import Stats
from ..params import SamplingParams
from .acceptance import DecodedDialogue
from .judge import NOT_COMPARED, Judge, first_difference
from .modes import Arms, Case, Decoded
from .reference import AnsweredDialogue, AnsweredTurn
from .report import Report, acceptance_fields
from .results import Reply


class Comparison(Judge):
    def __init__(
        self, report: Report, arms: Arms, tolerance: float, injection: bool, replay: Callable[[list[int]], str]
    ) -> None:
        super().__init__(report, arms.models.source.tokenizer, tolerance, injection, replay)
        self.arms = arms
        self.cases: list[Case] = []
        self._like_plain = True  # the prompt at hand, so far
        self.restart_timing()

    def restart_timing(self) -> None:
        """Forget the replies so far, in the report and in the engines' caches. What they proved stands."""
        self.arms.reset_caches()
        self.report.replies = []
        self._rounds: dict[str | None, Counter[int]] = defaultdict(Counter)  # by category
        self._tokens: Counter[str] = Counter()  # by arm
        self._seconds: dict[str, float] = defaultdict(float)

    def add(self, dialogue: AnsweredDialogue) -> None:
        self._like_plain = not dialogue.failure
        super().add(dialogue)
        self.report.identical_to_plain += self._like_plain

    def add_uncompared(self, dialogue: DecodedDialogue, params: SamplingParams) -> None:
        """Time a prompt that the reference has not answered. An exact engine must still equal its plain decoding."""
        for number, turn in enumerate(dialogue.turns, 1):
            decoded = self._run_arms(turn.prompt, params, dialogue.category)
            ours, where = decoded["speculative"], f"prompt {dialogue.number}, turn {number}"
            if ours.output.error:
                self.report.problems.append(f"{where} is truncated: {ours.output.error}")
            elif self.arms.exact and ours.output != decoded["plain"].output:
                self.report.problems.append(f"{where} differs from plain decoding at temperature {params.temperature}.")
            self.report.replies.append(shown_reply(dialogue.number, number, dialogue, NOT_COMPARED, ours))

    def _turn(self, dialogue: AnsweredDialogue, turn: AnsweredTurn, number: int) -> str:
        report, expected = self.report, turn.reply
        params = replace(self.arms.greedy, max_tokens=len(expected.tokens)) if expected.is_cut else self.arms.greedy
        decoded = self._run_arms(turn.prompt, params, dialogue.category, expected.tokens if self.injection else ())
        ours, plain, output = decoded["speculative"], decoded["plain"], decoded["speculative"].output
        differences = ours.overridden
        if not self.injection and (at := first_difference(output.token_ids, expected.tokens)) is not None:
            differences = {at: output.token_ids[at]}
        status = self._judge(turn, number, differences, len(output.token_ids), output.error)

        # An exact engine must equal its own plain decoding. Any other may differ from it at near-ties.
        like_plain = output == plain.output and ours.overridden == plain.overridden
        self._like_plain &= like_plain
        excused = expected.near_ties(self.tolerance)
        if not like_plain and (self.arms.exact or not set(plain.overridden.items()) <= excused):
            where = self._where(number)
            report.problems.append(f"{where} differs from plain decoding. Replay: {self.replay(turn.prompt)}")
            status = "mismatch"
        if self.arms.exact and self.injection:
            excused &= set(differences.items())
        self.cases.append(Case(turn.prompt, expected.tokens, excused))
        report.replies.append(shown_reply(report.num_prompts, number, dialogue, status, ours))
        return status

    def _run_arms(
        self, prompt: list[int], params: SamplingParams, category: str | None, forced: Sequence[int] = ()
    ) -> dict[str, Decoded]:
        names, decoded = list(self.arms.engines), {}
        first = len(self.report.replies) % len(names)  # each arm takes its turn at going first
        for name in names[first:] + names[:first]:
            (decoded[name],), seconds = self.arms.run(self.arms.engines[name], [prompt], params, [list(forced)])
            self._tokens[name] += len(decoded[name].output.token_ids)
            self._seconds[name] += seconds
        self._rounds[category] += decoded["speculative"].rounds
        return decoded

    def finish(self) -> None:
        super().finish()
        report = self.report
        record_rounds(report, self._rounds, self.arms.engines["speculative"].stats.max_depth)
        if self._tokens["plain"]:
            report.tokens_per_second |= {arm: self._tokens[arm] / self._seconds[arm] for arm in self.arms.engines}
            report.speedup = report.tokens_per_second["speculative"] / report.tokens_per_second["plain"]


def shown_reply(
    prompt: int, turn: int, dialogue: AnsweredDialogue | DecodedDialogue, status: str, decoded: Decoded
) -> Reply:
    return Reply(
        prompt=prompt,
        turn=turn,
        category=dialogue.category,
        question=dialogue.turns[turn - 1].question,
        status=status,
        pieces=decoded.output.pieces,
        sources=decoded.output.sources,
        id=dialogue.id,
        acceptance_length=decoded.acceptance_length,
        seconds=decoded.seconds,
    )


def record_rounds(report: Report, by_category: dict[str | None, Counter[int]], depth: int) -> None:
    """Give the report the acceptance of these rounds, which are counted by the drafts that they accepted."""
    overall = Stats(sum(by_category.values(), Counter()), max_depth=depth)
    report.mean_acceptance_length = overall.mean_acceptance_length
    report.acceptance_by_position = overall.acceptance_by_position
    report.by_category = {
        name: acceptance_fields(Stats(rounds, max_depth=depth)) for name, rounds in by_category.items() if name
    }
