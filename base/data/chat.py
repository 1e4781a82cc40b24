"""Turns prompts and conversations into token ids.

`render_prompt` is the only renderer of conversations. The trainer, the evaluation, `Engine.chat` and the server all
call it, so a head is trained on the same prompts that it will be served with.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import UserError
from .call_forms import function_of
from .control_tokens import BREAK, control_tokens
from .dialect import REASONING_FIELDS, Dialect, Json, apply_template, default_dialect
from .histories import fit_to_template

Conversation = Sequence[Mapping[str, Any]]
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MEDIA = ("image", "audio", "video")
# These are arguments of apply_chat_template, and not variables of the template. One of them even replaces the template.
_NOT_TEMPLATE_VARIABLES = frozenset({
    "self", "tokenizer", "messages", "conversation", "conversations", "tools", "chat_template", "add_generation_prompt",
    "continue_final_message", "tokenize", "sanitize_control_tokens", "padding", "truncation", "max_length",
    "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs",
})  # fmt: skip
# Tokenizers seldom merge these characters with the text that follows them.
_SEPARATORS = ("0", "\n", "\N{SNOWMAN}")
_MESSAGE_KEY_ORDER = ("role", "content", "name", "reasoning_content", "tool_call_id")
_TOOL_KEY_ORDER = ("name", "description", "parameters", "return", "response")
_TOOL_KEYS_NOT_SHOWN = ("type", "strict", "cache_control")
# LangChain says `args`, Anthropic `input` and `input_schema`, Llama `parameters`, and MCP `inputSchema`.
_OTHER_NAMES = {"arguments": ("args", "input", "parameters"), "parameters": ("input_schema", "inputSchema")}


def encode(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    """Tokenize a text. No token spans a `BREAK`, which `render_prompt` leaves in any control token of a message."""
    first, *rest = text.split(BREAK)
    try:
        text.replace(BREAK, "").encode()
    except UnicodeEncodeError:
        raise UserError("the text is not valid Unicode: it holds half of a surrogate pair.") from None
    tokens = tokenizer.encode(first, add_special_tokens=add_special_tokens, verbose=False)
    if not rest:
        return tokens
    end = len(tokens) - (_added_at_the_end(tokenizer) if add_special_tokens else 0)
    encoded = _encode_in_mid_text(tokenizer, list(dict.fromkeys(rest)))
    return [*tokens[:end], *(token for piece in rest for token in encoded[piece]), *tokens[end:]]


def _added_at_the_end(tokenizer: Any) -> int:
    """Return how many special tokens the tokenizer adds after a text."""
    last = encode(tokenizer, "a", add_special_tokens=False)[-1]
    return encode(tokenizer, "a")[::-1].index(last)


def _encode_in_mid_text(tokenizer: Any, pieces: list[str]) -> dict[str, list[int]]:
    """Encode each piece after a line break, which is then removed, so that SentencePiece puts no space before it."""
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    before, *batch = tokenizer(["\n" + piece for piece in ("", *pieces)], **options)["input_ids"]
    return {
        piece: tokens[len(before) :] if tokens[: len(before)] == before else encode_continuation(tokenizer, "0", piece)
        for piece, tokens in zip(pieces, batch)
    }


@functools.lru_cache(1)
def tokenizer_fingerprint(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


def encode_document(tokenizer: Any, text: str) -> list[int]:
    """Encode plain text, and add the tokenizer's special tokens unless the text already starts with BOS."""
    has_bos = bool(tokenizer.bos_token) and text.lstrip().startswith(tokenizer.bos_token)
    return encode(tokenizer, text.lstrip() if has_bos else text, add_special_tokens=not has_bos)


def encode_continuation(tokenizer: Any, prompt: str, text: str) -> list[int]:
    """Return the tokens that a model would generate to produce `text` after `prompt`.

    If `text` were encoded alone, SentencePiece would give it a leading space. If it is encoded after the prompt, it
    may merge with the prompt's last token ("\\n" and "\\nHi" give "\\n\\n", "Hi"), and a model cannot change that
    token. In that case, the text is encoded after a separator instead.
    """
    for context in (prompt, *_SEPARATORS):
        before = encode(tokenizer, context, add_special_tokens=False)
        together = encode(tokenizer, context + text, add_special_tokens=False)
        if together[: len(before)] == before:
            return together[len(before) :]
    raise UserError(f"the tokenizer cannot start a token at {text[:20]!r}.")


def check_template_kwargs(options: Any) -> None:
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise UserError(f'chat_template_kwargs must be like {{"enable_thinking": false}}, not {options!r:.80}.')
    if reserved := sorted(options.keys() & _NOT_TEMPLATE_VARIABLES):
        raise UserError(f"chat_template_kwargs cannot set {reserved[0]}, which is not a variable of the template.")


def effort_options(reasoning_effort: str | None) -> Json:
    """Return the template options that a request's `reasoning_effort` stands for.

    Most templates have only an on/off switch for reasoning, so the effort sets that switch too, as it does in vLLM.
    """
    if reasoning_effort is None:
        return {}
    return {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}


def render_prompt(
    dialect: Dialect,
    messages: Conversation,
    *,
    tools: Sequence[Any] | None,
    tool_choice: Any,
    add_generation_prompt: bool,
    options: Mapping[str, Any],
    moves_dropped: bool = True,
) -> str:
    """Render a conversation and its tools, given as in OpenAI's chat API. `options` go to the chat template.

    Tokenize the result with `encode`, which keeps any control token in the messages, tools or options as text.
    Without `moves_dropped`, a message that the template has no place for is left to vanish.
    """
    if not dialect.tokenizer.chat_template:
        raise UserError("this model has no chat template. Send a plain prompt, or give one with --chat-template.")
    if isinstance(messages, str) or not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise UserError('a conversation is a list of messages such as {"role": "user", "content": "Hello"}.')
    control = control_tokens(dialect)
    try:
        offered = [control.escape(standard_tool(tool)) for tool in tools or () if dialect.accepts_tools(tool_choice)]
        escaped = [control.escape_message(_standard_message(message)) for message in messages]
        options = {name: control.escape(value) for name, value in options.items()}
        template_tools = offered if offered and dialect.shows.tools else None

        def render(fitted: list[Json]) -> str:
            return apply_template(dialect.tokenizer, fitted, template_tools, add_generation_prompt, options)

        fitted = fit_to_template(dialect, escaped, offered, render if moves_dropped else str)  # str shows everything.
        return control.settle(render(fitted))
    except RecursionError:
        raise UserError("the conversation or its tools are nested too deeply.") from None
    except UserError as error:  # Its message may quote the escaped text.
        error.args = (str(error).replace(BREAK, "").replace(r"\udbff", ""),)
        raise


def render_chat(
    tokenizer: Any,
    messages: Conversation,
    add_generation_prompt: bool = True,
    tools: Sequence[Any] | None = None,
    tool_choice: Any = "auto",
    **options: Any,
) -> str:
    """Render a conversation as a server would that was started without any flags for tools."""
    return render_prompt(
        default_dialect(tokenizer),
        messages,
        tools=tools,
        tool_choice=tool_choice,
        add_generation_prompt=add_generation_prompt,
        options=options,
    )


def encode_chat(tokenizer: Any, messages: Conversation, **options: Any) -> list[int]:
    return encode(tokenizer, render_chat(tokenizer, messages, **options), add_special_tokens=False)


def reasoning_of(message: Mapping[str, Any]) -> Any:
    """Return the message's reasoning from whichever field holds it, or None."""
    return next(filter(None, map(message.get, REASONING_FIELDS)), None)


def with_openai_keys(function: Mapping[str, Any], key: str) -> Json:
    """Give a call its `arguments`, or a tool its `parameters`, if another API's name for that key holds them."""
    if function.get(key) is None:
        for other in _OTHER_NAMES[key]:
            if function.get(other) is not None:
                rest = {name: value for name, value in function.items() if name not in (key, other)}
                return rest | {key: function[other]}
    return dict(function)


def _standard_message(given: Mapping[str, Any]) -> Json:
    """Bring a message into one form, whichever of the equivalent forms a client or a dataset used.

    Templates test whether a field is present, so null fields are removed. Only `content` is always present.
    """
    message = {name: value for name, value in given.items() if value is not None}
    message["content"] = _joined_text(message.get("content", ""))
    if message.get("role") == "developer":
        message["role"] = "system"
    if reasoning := reasoning_of(message):
        message = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
        message["reasoning_content"] = reasoning
    if "tool_call_id" in message:
        message["tool_call_id"] = str(message["tool_call_id"])
    calls, legacy_call = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls or legacy_call:
        message["tool_calls"] = _standard_calls(calls or [legacy_call])
    return _in_order(message, _MESSAGE_KEY_ORDER)


def _joined_text(content: Any) -> Any:
    """Join a list of text parts. Media are refused, since the model would see only the template's placeholder."""
    if not isinstance(content, list):
        return content
    parts = [part if isinstance(part, Mapping) else {} for part in content]
    for part in parts:
        if medium := next((name for name in _MEDIA if part.get(name) or name in str(part.get("type"))), None):
            raise UserError(f"a message holds {medium} content, but only text is served, even by a multimodal model.")
    is_all_text = all(isinstance(part.get("text"), str) for part in parts)
    return "\n".join(part["text"] for part in parts) if is_all_text else content


def _standard_calls(calls: Any) -> list[Json]:
    if not isinstance(calls, list | tuple) or not all(isinstance(function_of(call).get("name"), str) for call in calls):
        raise UserError('tool_calls must be a list of calls such as {"function": {"name": ..., "arguments": ...}}.')
    standard = []
    for call in calls:
        given = with_openai_keys(function_of(call), "arguments")
        function = {"name": given["name"], "arguments": given.get("arguments") or {}}
        standard.append({"id": str(call.get("id") or ""), "type": "function", "function": function})
    return standard


def standard_tool(tool: Any) -> Any:
    """Bring a tool into OpenAI's form. It gets a description and parameters, because some templates need both.

    A Python function is described from its signature and docstring. A tool without a name is left as it is.
    """
    if callable(tool):
        from transformers.utils import get_json_schema

        tool = get_json_schema(tool)
    fields = with_openai_keys(function_of(tool), "parameters")
    given = {key: value for key, value in fields.items() if value is not None}
    if "name" not in given:
        return tool
    shown = {key: value for key, value in given.items() if key not in _TOOL_KEYS_NOT_SHOWN}
    function = _in_order({"description": ""} | shown, _TOOL_KEY_ORDER)
    function["parameters"] = given.get("parameters") or {"type": "object", "properties": {}}
    return {"type": "function", "function": function}


def _in_order(fields: Json, first_keys: Sequence[str]) -> Json:
    """Put the keys in a fixed order, since a template may print the whole object as JSON."""
    return {key: fields[key] for key in (*first_keys, *fields) if key in fields}
