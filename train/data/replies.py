"""Works out the text that a model would have to generate, after its prompt, to give a reply that is in the data.

Often that is just the text that the finished conversation adds to the prompt. But a template renders a finished turn
as context for later turns, and may change that turn or the text before it. For example, with DeepSeek-R1's template:

    prompt      <User>Half of 18?<Assistant><think>\\n
    finished    <User>Half of 18?<Assistant>It is 9.<End>
    generated   9 + 9 = 18\\n</think>\\n\\nIt is 9.<End>

We find out what a template does by rendering messages that contain `PROBE`, and never by searching for the reply's
own text.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...base.data.chat import reasoning_of
from ...base.data.control_tokens import control_tokens
from ...base.data.dialect import REASONING_FIELDS, default_dialect
from ...base.data.messages import Message
from ...base.data.rows import Unusable
from ...base.data.turns import PROBE, Turns
from ...base.errors import UserError

Note = Callable[[Unusable], None]  # counts a part of a row that is left out
_NO_PLACE_FOR_CALL = "with a tool call that the chat template has no place for"
_REASONING_END = re.compile(r"</([\w:]*(?:think|thought)\w*)>")


@dataclass(frozen=True)
class _SplitReply:
    """A reply, split into its reasoning and its answer."""

    block: str  # the reasoning as a model generates it, with its tags and trailing space; empty if there is none
    answer: Message  # the reply without its reasoning
    probed: Message  # the reply with PROBE in its reasoning


def reply_text(turns: Turns, note: Note) -> str:
    """Return the text that the model would generate for `turns.given`, including whatever ends the turn."""
    reply, prompt = turns.given, turns.render()
    assert reply is not None
    if reply.get("tool_calls") and not turns.can_call_tools:
        raise Unusable(_NO_PLACE_FOR_CALL)
    tag = _REASONING_END.search(str(turns.tokenizer.chat_template))
    opener, closer = (f"<{tag[1]}>", tag[0]) if tag else ("<think>", "</think>")
    prompt_opens, prompt_closes = prompt.rstrip().endswith(opener), prompt.rstrip().endswith(closer)
    reasoning = _split_reasoning(reply, opener, closer)

    block = ""
    if reasoning.block and prompt_closes:
        note(Unusable("turns' reasoning, since the prompt turns thinking off"))
    elif reasoning.block:
        template_keeps_it = PROBE in turns.render(reasoning.probed)
        if template_keeps_it and (text := _continuation(turns, prompt, reply)) is not None:
            return text
        if template_keeps_it or prompt_opens or tag:
            block = reasoning.block
        else:
            note(Unusable("turns' reasoning, which the chat template has no place for"))
    if not block and (text := _continuation(turns, prompt, reasoning.answer)) is not None:
        return text
    if prompt_opens:  # The prompt has opened the reasoning, so the model must close it even if it is empty.
        trailing_space = prompt[len(prompt.rstrip()) :]
        block = block.lstrip().removeprefix(opener).removeprefix(trailing_space) or f"\n{closer}\n\n"
    if block:  # It does not pass through the template.
        control = control_tokens(default_dialect(turns.tokenizer))
        block = control.settle(control.escape_reply(block))
    return block + _finished_body(turns, reasoning.answer)


def note_lost_tools(finished: Turns, note: Note) -> None:
    """Count a list of tools that is missing from a dialogue's last prompt. The server would leave it out too."""
    if not finished.tools:
        return
    history = finished.history[:-1]
    without_tools = Turns(finished.tokenizer, replace(finished.dialogue, tools=None))
    with contextlib.suppress(UserError):  # A refusal is counted for the turn that causes it.
        if without_tools.render_messages(history, True) == finished.render_messages(history, True):
            note(Unusable("lists of tools that the chat template has no place for"))


def note_lost_tool_calls(finished: Turns, note: Note) -> None:
    """Count the tool calls that are lost from the context. This happens only if the model has no chat template."""
    for message in finished.history[:-1]:
        if message.get("tool_calls") and not finished.tokenizer.chat_template:
            note(Unusable(f"turns {_NO_PLACE_FOR_CALL}"))


def _split_reasoning(reply: Message, opener: str, closer: str) -> _SplitReply:
    """Separate the reasoning, which is either in a field of its own or in the content up to `closer`."""
    bare = {name: value for name, value in reply.items() if name not in REASONING_FIELDS}
    if text := reasoning_of(reply):
        block = f"{opener}\n{str(text).strip()}\n{closer}\n\n"
        return _SplitReply(block, bare, bare | {"reasoning_content": PROBE})
    thoughts, found, rest = reply["content"].rpartition(closer)
    if not found:
        return _SplitReply("", reply, reply)
    answer = rest.lstrip()
    block = reply["content"].removesuffix(answer)
    return _SplitReply(block, bare | {"content": answer}, bare | {"content": thoughts + PROBE + closer + rest})


def _continuation(turns: Turns, prompt: str, reply: Message) -> str | None:
    """Return what the finished turn adds to the generation prompt, or None if it does not start with that prompt."""
    finished = turns.render(reply)
    if not finished.startswith(prompt):  # Perhaps only earlier text changed, as when the system text moves.
        prompt, finished = _after_history(turns), _after_history(turns, reply)
    return finished.removeprefix(prompt) if finished.startswith(prompt) else None


def _finished_body(turns: Turns, reply: Message) -> str:
    """Return the finished turn, from the point where its content or its tool calls begin."""
    finished = _after_history(turns, reply)
    opening = _after_history(turns, {"role": "assistant", "content": PROBE}).partition(PROBE)[0]
    if not finished.startswith(opening):
        # A tool call may have another opening. Cut before the tag in which the two differ, so that it stays whole.
        opening = re.sub(r"<[^<>]*$|\[[^\[\]]*$", "", opening[: shared_length(opening, finished)])
    return finished.removeprefix(opening)


def _after_history(turns: Turns, *more: Message) -> str:
    """Return the part of `turns.render(*more)` that follows the text of the history's last message."""
    *earlier, last = turns.history
    end = PROBE + "End"
    text = turns.render_messages([*earlier, last | {"content": last["content"] + end}, *more], not more)
    if end not in text:
        raise Unusable("that answer a message that the chat template leaves out")
    return text.rpartition(end)[2]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next((at for at, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))
