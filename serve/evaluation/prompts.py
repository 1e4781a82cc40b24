"""Loads the prompts of an evaluation, and leads each of them through its turns."""

from __future__ import annotations

import itertools
import json
import logging
import os
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...base.data.chat import check_template_kwargs
from ...base.data.conversations import Dialogue, read_dialogues, to_dialogues
from ...base.data.folders import DEFAULT_SPLIT
from ...base.data.row_requests import RowRequest
from ...base.data.rows import Dropped
from ...base.data.turns import PROBE, Turns
from ...base.errors import UserError
from ..params import SamplingParams
from ..request import Request
from ..scheduling.intake import Intake
from .estimate import counted
from .results import Reply

logger = logging.getLogger(__name__)
PromptSource = str | Path | Sequence[Any] | None
AnyReply = TypeVar("AnyReply")


def load_prompts(
    prompts: PromptSource,
    column: str | None = None,
    num_prompts: int | None = None,
    *,
    split: str = DEFAULT_SPLIT,
    subset: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    ignore_fields: Collection[str] = (),
) -> list[Dialogue]:
    """Load prompts from a file, a folder, a Hub dataset or a list. None gives the built-in set.

    A list may hold strings, conversations, rows or token ids. Reading stops after `num_prompts` usable rows.
    """
    check_template_kwargs({} if chat_template_kwargs is None else chat_template_kwargs)
    dropped = Dropped()
    if prompts is None:
        prompts = str(resources.files(__package__) / "prompts.jsonl")
    if isinstance(prompts, str) and " " in prompts and not os.path.exists(os.path.expanduser(prompts)):
        raise UserError(
            f"{prompts!r:.200} is not a file or folder. To evaluate a prompt itself, put it in a .txt file, or in "
            "Python pass it in a list."
        )
    if isinstance(prompts, str | Path):
        found = read_dialogues(prompts, dropped, column, split, subset, num_prompts is not None, ignore_fields)
    else:
        found = _listed_dialogues(prompts, dropped, column, ignore_fields)
    first = itertools.islice(found, num_prompts)
    dialogues = [dialogue.with_template_defaults(chat_template_kwargs) for _, dialogue in first]
    if dropped and not dialogues:
        raise UserError(f"there is no usable prompt. Rows dropped: {dropped}.")
    if dropped:
        logger.warning("warning: rows dropped: %s", dropped)
    if any(dialogue.request for dialogue in dialogues):
        from ..openai.rows import check_fields  # imported late, because plain prompts need no pydantic

        for dialogue in dialogues:
            check_fields(dialogue)
    return dialogues


def _listed_dialogues(
    prompts: Sequence[Any], dropped: Dropped, column: str | None, ignored: Collection[str]
) -> Iterator[tuple[str, Dialogue]]:
    if prompts and isinstance(prompts[0], Dialogue):
        return ((dialogue.where, dialogue) for dialogue in prompts)
    rows = [prompts] if prompts and isinstance(prompts[0], Mapping) and "role" in prompts[0] else prompts
    return to_dialogues(((f"prompt {number}", row) for number, row in enumerate(rows, 1)), dropped, column, ignored)


def check_requests(dialogues: Sequence[Dialogue], intake: Intake) -> list[tuple[str, Request]]:
    """Refuse a row whose request this model cannot honour. Return a stand-in for each distinct request, by row."""
    if not any(dialogue.request for dialogue in dialogues):
        return []
    from ..openai.rows import RowChecker

    return RowChecker(intake).check_all(dialogues)


def count_own_fields(dialogues: Sequence[Dialogue]) -> dict[str, int]:
    """Return how many of the rows set each field of a request."""
    return dict(Counter(name for dialogue in dialogues if dialogue.request for name in dialogue.request.fields))


def copy_of(request: Request, forced: Sequence[int] = (), **changes: Any) -> Request:
    """Return a request that an engine can run again. `changes` are to its sampling, its max_tokens or its salt."""
    max_tokens = changes.get("max_tokens", request.max_tokens)
    changes |= {"max_tokens": max_tokens, "min_tokens": min(request.params.min_tokens, max_tokens)}
    params = replace(request.params, **changes)
    seed = changes.get("seed", request.seed)
    return replace(
        request, params=params, max_tokens=max_tokens, seed=seed, forced=tuple(forced), arrived_at=time.monotonic()
    )


def describe_source(prompts: PromptSource, count: int) -> str:
    if prompts is None:
        return counted(count, "built-in prompt")
    return f"{counted(count, 'row')} of {prompts}" if isinstance(prompts, str | Path) else f"{count} given"


def template_kwargs_of_run(head: object) -> dict[str, Any]:
    """Return the data.chat_template_kwargs that a head was trained with, if the head is still in its run's folder."""
    if not isinstance(head, str | Path):
        return {}
    folder = Path(head).expanduser().resolve()
    run_folder = folder.parent if folder.name == "head" else folder
    try:
        return json.loads((run_folder / "run.json").read_bytes())["settings"]["data.chat_template_kwargs"]
    except (OSError, ValueError, LookupError, TypeError):  # the folder holds no run, or the run set no such options
        return {}


@dataclass(frozen=True)
class PromptTurn:
    """One turn of a prompt: the tokens that the model continues, and the labels that a report shows."""

    prompt: int  # counted from 1
    number: int  # counted from 1
    id: str  # the row's own id, or else the prompt's number
    category: str | None
    question: str
    tokens: list[int]
    kind: str  # the row's category, or else schema, tools, completion or chat
    request: Request  # with the row's own settings, and the evaluation's wherever the row has none
    own: RowRequest | None  # the row's own settings

    @property
    def is_sampled(self) -> bool:
        return bool(self.request.params.temperature)

    def greedy(self, forced: Sequence[int] = ()) -> Request:
        """Return the request at temperature 0, as it is compared. It keeps its grammar, its penalties and its stops."""
        return copy_of(self.request, forced, temperature=0)

    def __str__(self) -> str:
        return f"prompt {self.prompt}, turn {self.number}"

    def reply(self, status: str, **measured: Any) -> Reply:
        """Return the report's entry for a reply to this turn."""
        return Reply(self.prompt, self.number, self.category, self.question, status, id=self.id, **measured)


class Exchange(Generic[AnyReply]):
    """One prompt as a model answers it, turn by turn. Each later turn follows that model's own replies."""

    def __init__(self, number: int, dialogue: Dialogue, intake: Intake, max_turns: int | None) -> None:
        check_requests([dialogue], intake)
        self.number = number
        self.turns: list[tuple[PromptTurn, AnyReply]] = []
        self.problem: str | None = None  # why the exchange ended early
        self._dialogue, self._intake, self._max_turns = dialogue, intake, max_turns
        self._history = Turns(intake.source.tokenizer, dialogue)

    def next_request(self, defaults: SamplingParams, longest: int | None = None) -> Request | None:
        """Return the request for the next turn, or None if there is none or it cannot run. Call `answer` after it.

        The row's own settings take precedence over `defaults`, but no reply has more than `longest` tokens.
        """
        if not self._history or self.problem or len(self.turns) == self._max_turns:
            return None
        number = len(self.turns) + 1
        try:
            tokens = self._history.prompt()
            request = self._request(tokens, defaults, longest)
            question = _question(self._history, tokens)
        except UserError as error:
            self.problem = f"prompt {self.number}, turn {number} could not run: {error}"
            return None
        row = self._dialogue
        labels = self.number, number, row.id or str(self.number), row.category, question
        self.asked = PromptTurn(*labels, tokens, row.kind, request, row.request)
        return request

    def _request(self, tokens: list[int], defaults: SamplingParams, longest: int | None) -> Request:
        if self._dialogue.request is None:
            is_too_long = longest is not None and longest < (defaults.max_tokens or longest + 1)
            return self._intake.new_request(tokens, replace(defaults, max_tokens=longest) if is_too_long else defaults)
        from ..openai.rows import row_request

        return row_request(self._intake, tokens, self._dialogue.request, defaults, longest)

    def answer(self, reply: AnyReply, tokens: list[int], error: str | None = None) -> None:
        self.turns.append((self.asked, reply))
        self._history.answer_with(tokens)
        if error:
            self.problem = f"{self.asked} is truncated: {error}"


def _question(turns: Turns, prompt: list[int]) -> str:
    """Return the message that the next turn answers. For a prompt in token ids, find the user's last message in it."""
    if content := turns.history[-1]["content"]:
        return content
    if turns.tokenizer.chat_template:
        opening, closing = _text_around_question(turns)
        text = turns.tokenizer.decode(prompt)
        if opening and opening in text and text.endswith(closing):
            return text.removesuffix(closing).rpartition(opening)[2]
    return turns.tokenizer.decode(prompt, skip_special_tokens=True).strip()


def _text_around_question(turns: Turns) -> tuple[str, str]:
    """Return the text that the chat template puts before every message of the user, and after the last one."""
    question = {"role": "user", "content": PROBE}
    earlier = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
    try:
        first, _, closing = turns.render_messages([question], True).partition(PROBE)
        later = turns.render_messages([*earlier, question], True).partition(PROBE)[0]
    except UserError:  # the template refuses such a conversation
        return "", ""
    shared_end = os.path.commonprefix([first[::-1], later[::-1]])[::-1]  # noqa: RUF071 (these are not paths)
    return shared_end.lstrip(), closing
