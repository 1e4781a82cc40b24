"""The prompts of an evaluation."""

from __future__ import annotations

import itertools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from ...base.data.chat import check_template_kwargs
from ...base.data.conversations import Dialogue, read_dialogues, to_dialogues
from ...base.data.dropped import Dropped
from ...base.data.folders import DEFAULT_SPLIT
from ...base.data.turns import PROBE, Turns
from ...base.errors import UserError
from .estimate import counted

logger = logging.getLogger(__name__)
PromptSource = str | Path | Sequence[Any] | None


def load_prompts(
    prompts: PromptSource,
    column: str | None = None,
    num_prompts: int | None = None,
    *,
    split: str = DEFAULT_SPLIT,
    subset: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[Dialogue]:
    """A file, folder or Hub dataset; a list of strings or conversations; or None for the built-in set.

    Reading stops after `num_prompts` usable rows.
    """
    check_template_kwargs({} if chat_template_kwargs is None else chat_template_kwargs)
    dropped = Dropped()
    if prompts is None:
        prompts = str(resources.files(__package__) / "prompts.jsonl")
    if isinstance(prompts, str) and " " in prompts and not os.path.exists(os.path.expanduser(prompts)):
        raise UserError(f"{prompts!r:.200} is not a file or folder. To evaluate a prompt itself, pass it in a list.")
    if isinstance(prompts, str | Path):
        found = read_dialogues(prompts, dropped, column, split=split, subset=subset, stream=num_prompts is not None)
    else:
        rows = [prompts] if prompts and isinstance(prompts[0], Mapping) and "role" in prompts[0] else prompts
        found = to_dialogues(((f"prompt {number}", row) for number, row in enumerate(rows, 1)), dropped, column)
    first = itertools.islice(found, num_prompts)
    dialogues = [dialogue.with_template_defaults(chat_template_kwargs) for _, dialogue in first]
    if dropped and not dialogues:
        raise UserError(f"there is no usable prompt. Rows dropped: {dropped}.")
    if dropped:
        logger.warning("warning: rows dropped: %s", dropped)
    return dialogues


def describe_source(prompts: PromptSource, count: int) -> str:
    if prompts is None:
        return counted(count, "built-in prompt")
    return f"{counted(count, 'row')} of {prompts}" if isinstance(prompts, str | Path) else f"{count} given"


def row_id(dialogue: Dialogue, number: int) -> str:
    return dialogue.id or str(number)


def question_of(turns: Turns, prompt: list[int]) -> str:
    """What the next turn answers, for a reader. Of a prompt in token ids, that is its last user's message."""
    if content := turns.history[-1]["content"]:
        return content
    if turns.tokenizer.chat_template:
        opening, closing = _around_a_question(turns)
        text = turns.tokenizer.decode(prompt)
        if opening and opening in text and text.endswith(closing):
            return text.removesuffix(closing).rpartition(opening)[2]
    return turns.tokenizer.decode(prompt, skip_special_tokens=True).strip()


def _around_a_question(turns: Turns) -> tuple[str, str]:
    """What the template puts before a user's message, in the first turn and later ones alike, and after the last."""
    question = {"role": "user", "content": PROBE}
    earlier = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
    try:
        first, _, closing = turns.render_messages([question], True).partition(PROBE)
        later = turns.render_messages([*earlier, question], True).partition(PROBE)[0]
    except UserError:  # a template that takes no such conversation
        return "", ""
    shared_end = os.path.commonprefix([first[::-1], later[::-1]])[::-1]  # noqa: RUF071 (these are no paths)
    return shared_end.lstrip(), closing


def template_kwargs_of_run(head: object) -> dict[str, Any]:
    """The data.chat_template_kwargs that a head was trained with, if it lies in its run's folder."""
    if not isinstance(head, str | Path):
        return {}
    folder = Path(head).expanduser().resolve()
    run_folder = folder.parent if folder.name == "head" else folder
    try:
        return json.loads((run_folder / "run.json").read_bytes())["settings"]["data.chat_template_kwargs"]
    except (OSError, ValueError, LookupError, TypeError):  # no run of ours, or one that set none
        return {}
