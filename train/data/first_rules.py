"""The rows of a run whose run.json has no `text_rules`, or 1.

Such a run goes on with its stored text. To tell that its data are unchanged, we need the very rows that its key was
made from: those of every split in a folder, with fewer fields, and usable by other tests. Nothing here may change.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...base.data.chat import encode
from ...base.data.conversations import (
    Dialogue,
    Fields,
    Message,
    Unusable,
    arrange,
    prompt_columns,
    role_and_content,
    row_fields,
)
from ...base.data.folders import SUFFIXES, data_suffix
from ...base.data.readers import file_rows, read_rows
from ...base.data.text_files import Row
from ...base.data.tool_data import from_json_text
from ...base.data.turns import Turns
from ...base.errors import UserError
from ...base.files import read_json
from ...base.models.source import ModelSource
from ..recipe import DataRecipe
from .examples import Encoder


def eos_token_ids(source: ModelSource) -> set[int]:
    """The tokenizer's EOS counts only if no config names one."""
    ids = source.generation_config.get("eos_token_id")
    if ids is None:
        ids = getattr(source.config, "eos_token_id", None)
    if ids is None:
        ids = source.tokenizer.eos_token_id
    return {ids} if isinstance(ids, int) else set(ids or ())


def dialogues(data: DataRecipe, encoder: Encoder) -> Iterator[Dialogue]:
    usable = (dialogue for dialogue in _parsed(data) if _is_usable(dialogue, data.regenerate, encoder))
    return itertools.islice(usable, data.num_samples)


def _rows(data: DataRecipe) -> Iterator[Row]:
    if data.path is None:
        return
    path, columns = Path(data.path).expanduser(), prompt_columns(data.column)
    if not path.exists():
        yield from read_rows(data.path, columns, data.split, data.subset)
    elif (path / "dataset_dict.json").exists():
        splits = read_json(path / "dataset_dict.json")["splits"]
        yield from file_rows(path / (splits[0] if len(splits) == 1 else data.split), columns)
    elif path.is_file() or (path / "state.json").exists():
        yield from file_rows(path, columns)
    else:
        for file in sorted(path.rglob("*")):
            is_hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in file.relative_to(path).parts)
            is_paperwork = file.stem.lower() in ("readme", "license", "dataset_infos")
            if data_suffix(file) in SUFFIXES and file.is_file() and not is_hidden and not is_paperwork:
                yield from file_rows(file, columns)


def _parsed(data: DataRecipe) -> Iterator[Dialogue]:
    for _, row in _rows(data):
        fields, columns = row_fields(row, data.column)
        with contextlib.suppress(Unusable):
            dialogue, tools = arrange(fields, columns, _message), from_json_text(fields.get("tools"))
            has_tools = tools and isinstance(tools, list) and not dialogue.token_ids
            yield replace(dialogue, tools=tools if has_tools else None, bare_prompt=None)


def _message(turn: Fields) -> Message:
    names = ("tool_calls", "tool_call_id", "name", "reasoning_content")
    return role_and_content(turn) | {name: turn[name] for name in names if turn.get(name)}


class _UnconvertedTurns(Turns):
    """Messages reach the template just as they are stored."""

    def render_messages(self, messages: list[Message], add_generation_prompt: bool) -> str:
        if not self.tokenizer.chat_template:
            return super().render_messages(messages, add_generation_prompt)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=self.tools, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template can raise anything
            raise UserError("the chat template refused the conversation") from error


def _is_usable(dialogue: Dialogue, regenerate: bool, encoder: Encoder) -> bool:
    turns = _UnconvertedTurns(encoder.tokenizer, dialogue)
    if regenerate:
        return _prompt_fits(turns, encoder)
    if dialogue.is_text:
        return len(encode(encoder.tokenizer, "".join(each["content"] for each in dialogue.messages if each))) >= 3
    has_reply = False
    while turns and (given := turns.given) and _prompt_fits(turns, encoder):
        if given["content"].strip() or given.get("tool_calls"):
            try:
                turns.render(given)
            except UserError:
                return False
            has_reply = True
        turns.answer()
    return has_reply


def _prompt_fits(turns: Turns, encoder: Encoder) -> bool:
    try:
        prompt = turns.prompt()
    except UserError:
        return False
    in_vocabulary = not turns.token_ids or 0 <= min(prompt) <= max(prompt) < len(encoder.tokenizer)
    return in_vocabulary and 0 < len(prompt) <= encoder.max_length - 2
