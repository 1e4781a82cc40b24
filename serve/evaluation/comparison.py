"""Running each prompt through every arm, and judging the differences."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable

from ...base.conversations import Dialogue
from ...base.errors import UserError
from ...base.turns import Turns
from ..request import Output, Request
from ..stats import Stats
from .arms import Arms, Case
from .reference import Reference, ReferenceReply
from .report import Divergence, Reply, Report, acceptance_fields

STATUSES = ("identical", "near-tie", "mismatch")


class Comparison:
    def __init__(
        self,
        report: Report,
        arms: Arms,
        reference: Reference,
        tolerance: float,
        injection: bool,
        replay: Callable[[list[int]], str],
    ) -> None:
        self.report, self.arms, self.reference = report, arms, reference
        self.tolerance, self.injection, self.replay = tolerance, injection, replay
        self.tokenizer = arms.models.source.tokenizer
        self.bit_exact = arms.models.device.type == "cuda"
        self.cases: list[Case] = []
        self._rounds: dict[str | None, Counter[int]] = defaultdict(Counter)
        self._tokens: Counter[str] = Counter()
        self._seconds: dict[str, float] = defaultdict(float)

    def add(self, dialogue: Dialogue, max_turns: int | None) -> None:
        """A prompt's status is that of its worst turn."""
        report = self.report
        report.num_prompts += 1
        turns, statuses, like_plain = Turns(self.tokenizer, dialogue), list[str](), True
        while turns and len(statuses) != max_turns:
            try:
                status, same, text = self._turn(turns, len(statuses) + 1, dialogue.category)
            except UserError as error:
                report.problems.append(f"prompt {report.num_prompts}, turn {len(statuses) + 1} could not run: {error}")
                statuses, like_plain = ["mismatch"], False
                break
            statuses.append(status)
            like_plain &= same
            turns.answer(text)
        worst = max(statuses, key=STATUSES.index, default="mismatch")
        report.identical += worst == "identical"
        report.near_ties += worst == "near-tie"
        report.mismatches += worst == "mismatch"
        report.identical_to_plain += like_plain

    def _turn(self, turns: Turns, turn: int, category: str | None) -> tuple[str, bool, str]:
        """The turn's status, whether it equals plain decoding, and the reference's text."""
        report, prompt = self.report, turns.prompt()
        expected = self.reference.reply(self.arms.cores["plain"].new_request(prompt, self.arms.greedy))
        self._tokens["transformers"] += len(expected.tokens)
        self._seconds["transformers"] += expected.seconds
        results = self._run_arms(prompt, expected.tokens if self.injection else [])
        (request, output), (plain_request, plain_output) = results["speculative"], results["plain"]
        self._rounds[category] += request.rounds

        differences = dict(request.overridden)
        if not self.injection:  # past the first difference, the two replies have nothing to do with each other
            pairs = enumerate(zip(output.token_ids, expected.tokens))
            differences = dict([(at, ours) for at, (ours, theirs) in pairs if ours != theirs][:1])
        found = [self._divergence(prompt, turn, expected, at, token) for at, token in differences.items()]
        report.divergences += found
        report.injections += len(request.overridden)
        report.compared_tokens += min(differences) + 1 if differences and not self.injection else len(output.token_ids)
        status = "mismatch" if not all(item.near_tie for item in found) else "near-tie" if found else "identical"

        where = f"prompt {report.num_prompts}, turn {turn}"
        if output.error or (len(output.token_ids) != len(expected.tokens) and (self.injection or not found)):
            cause = output.error or f"{len(output.token_ids)} tokens against the reference's {len(expected.tokens)}"
            report.problems.append(f"{where} is truncated: {cause}")
            status = "mismatch"
        same = output == plain_output and request.overridden == plain_request.overridden
        excused = {
            (at, token)
            for at, token in (expected.logprobs >= expected.logprobs.amax(1, True) - self.tolerance).nonzero().tolist()
        }
        if not same and (self.bit_exact or not set(plain_request.overridden.items()) <= excused):
            report.problems.append(f"{where} differs from plain decoding. Replay: {self.replay(prompt)}")
            status = "mismatch"
        self.cases.append(
            Case(
                prompt,
                expected.tokens,
                set(differences.items()) & excused if self.bit_exact and self.injection else excused,
            )
        )
        question = turns.history[-1]["content"] or self.tokenizer.decode(prompt)
        report.replies.append(
            Reply(report.num_prompts, turn, category, question, status, output.pieces, output.sources)
        )
        return status, same, self.tokenizer.decode(expected.tokens, skip_special_tokens=True)

    def _run_arms(self, prompt: list[int], forced: list[int]) -> dict[str, tuple[Request, Output]]:
        names, results = list(self.arms.cores), {}
        first = len(self.cases) % len(names)  # each arm takes its turn at going first
        for name in names[first:] + names[:first]:
            (request,), (output,), seconds = self.arms.run(self.arms.cores[name], [prompt], forced=[forced])
            self._tokens[name] += len(output.token_ids)
            self._seconds[name] += seconds
            results[name] = request, output
        return results

    def _divergence(self, prompt: list[int], turn: int, expected: ReferenceReply, at: int, token: int) -> Divergence:
        tokens, gap = (expected.tokens[at], token), expected.gap(at, token)
        gap = gap if gap < 1e9 else 1e9  # JSON has no NaN or infinity
        texts = [self.tokenizer.decode([each]) for each in tokens]
        chances = [expected.probability(at, each) for each in tokens]
        return Divergence(
            self.report.num_prompts, turn, at, *tokens, texts[0], texts[1], chances[0], chances[1],
            gap, gap <= self.tolerance, self.replay(prompt),
        )  # fmt: skip

    def finish(self) -> None:
        report, depth = self.report, self.arms.cores["speculative"].stats.max_depth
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
                arm: self._tokens[arm] / self._seconds[arm] for arm in ("transformers", *self.arms.cores)
            }
            report.speedup = report.tokens_per_second["speculative"] / report.tokens_per_second["plain"]
        if not report.compared_tokens:
            report.problems.append("nothing was compared.")
        report.passed = (
            not report.mismatches and not report.problems and all(check["passed"] for check in report.checks.values())
        )
