"""What the served model would have to write, after its generation prompt, to give a reply from the data.

Often that is simply what the finished conversation adds to the prompt. But templates render a finished turn for
later turns to read, and may change it or what precedes it. With R1's template:

    prompt      <User>Half of 18?<Assistant><think>\\n
    finished    <User>Half of 18?<Assistant>It is 9.<End>
    written     9 + 9 = 18\\n</think>\\n\\nIt is 9.<End>

We learn what a template does by rendering messages that hold `PROBE`, never by searching for the reply's own text.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...base.data.conversations import Message
from ...base.data.dialect import REASONING_FIELDS
from ...base.data.dropped import Unusable
from ...base.data.turns import PROBE, Turns
from ...base.errors import UserError

Note = Callable[[Unusable], None]  # counts a part of a row that is left out
_NO_PLACE_FOR_CALL = "with a tool call that the chat template has no place for"
_REASONING_END = re.compile(r"</([\w:]*(?:think|thought)\w*)>")


@dataclass(frozen=True)
class _Reasoning:
    """A reply, taken apart."""

    block: str  # as a model writes it, tags and following space included; empty if there is no reasoning
    answer: Message  # the reply without it
    probed: Message  # the reply with PROBE in its reasoning


def written_reply(turns: Turns, note: Note) -> str:
    """The text of `turns.given`, followed by whatever ends a turn."""
    reply, prompt = turns.given, turns.render()
    assert reply is not None
    if reply.get("tool_calls") and not turns.can_call_tools:
        raise Unusable(_NO_PLACE_FOR_CALL)
    tag = _REASONING_END.search(str(turns.tokenizer.chat_template))
    opener, closer = (f"<{tag[1]}>", tag[0]) if tag else ("<think>", "</think>")
    prompt_opens, prompt_closes = prompt.rstrip().endswith(opener), prompt.rstrip().endswith(closer)
    reasoning = _take_apart(reply, opener, closer)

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
    if prompt_opens:  # the prompt has written the block's start, and the model must close it even with nothing to say
        written_space = prompt[len(prompt.rstrip()) :]
        block = block.lstrip().removeprefix(opener).removeprefix(written_space) or f"\n{closer}\n\n"
    return block + _finished_body(turns, reasoning.answer)


def note_unseen_context(finished: Turns, note: Note) -> None:
    """Count what the template silently leaves out of a dialogue's last prompt. The server would leave it out too."""
    history = finished.history[:-1]
    probes = {index: f"{PROBE}{index}_" for index, each in enumerate(history) if each["role"] in ("system", "tool")}
    if not probes and not finished.tools:
        return
    probed = [each | {"content": each["content"] + probes.get(index, "")} for index, each in enumerate(history)]
    without_tools = Turns(finished.tokenizer, replace(finished.dialogue, tools=None))
    with contextlib.suppress(UserError):  # a refusal is counted with the turn that meets it
        prompt = finished.render_messages(probed, True)
        for index, probe in probes.items():
            if probe not in prompt:
                note(Unusable(f"{history[index]['role']} messages that the chat template has no place for"))
        if finished.tools and without_tools.render_messages(probed, True) == prompt:
            note(Unusable("lists of tools that the chat template has no place for"))


def note_unseen_tool_calls(finished: Turns, note: Note) -> None:
    """Count the tool calls that are lost from the context. This happens only if the model has no chat template."""
    for message in finished.history[:-1]:
        if message.get("tool_calls") and not finished.tokenizer.chat_template:
            note(Unusable(f"turns {_NO_PLACE_FOR_CALL}"))


def _take_apart(reply: Message, opener: str, closer: str) -> _Reasoning:
    """Reasoning is in a field of its own, or in the content up to `closer`."""
    bare = {name: value for name, value in reply.items() if name not in REASONING_FIELDS}
    if text := next(filter(None, map(reply.get, REASONING_FIELDS)), None):
        block = f"{opener}\n{str(text).strip()}\n{closer}\n\n"
        return _Reasoning(block, bare, bare | {"reasoning_content": PROBE})
    thoughts, found, rest = reply["content"].rpartition(closer)
    if not found:
        return _Reasoning("", reply, reply)
    answer = rest.lstrip()
    block = reply["content"].removesuffix(answer)
    return _Reasoning(block, bare | {"content": answer}, bare | {"content": thoughts + PROBE + closer + rest})


def _continuation(turns: Turns, prompt: str, reply: Message) -> str | None:
    """What the finished turn adds to the generation prompt; None if it opens in another way."""
    finished = turns.render(reply)
    if not finished.startswith(prompt):  # perhaps only earlier text has changed, as when the system text moves
        prompt, finished = _after_history(turns), _after_history(turns, reply)
    return finished.removeprefix(prompt) if finished.startswith(prompt) else None


def _finished_body(turns: Turns, reply: Message) -> str:
    """The finished turn, from where its content or its tool calls begin."""
    finished = _after_history(turns, reply)
    opening = _after_history(turns, {"role": "assistant", "content": PROBE}).partition(PROBE)[0]
    if not finished.startswith(opening):  # a tool call may open otherwise; keep the tag in which they part whole
        opening = re.sub(r"<[^<>]*$|\[[^\[\]]*$", "", opening[: shared_length(opening, finished)])
    return finished.removeprefix(opening)


def _after_history(turns: Turns, *more: Message) -> str:
    """Like `turns.render(*more)`, but only what follows the text of the history's last message."""
    *earlier, last = turns.history
    end = PROBE + "End"
    text = turns.render_messages([*earlier, last | {"content": last["content"] + end}, *more], not more)
    if end not in text:
        raise Unusable("that answer a message that the chat template leaves out")
    return text.rpartition(end)[2]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next((at for at, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))
