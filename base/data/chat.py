"""Prompts and conversations to token ids. Training, evaluation and serving all render through `render_chat`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import UserError, first_line

Conversation = Sequence[Mapping[str, Any]]
_MEDIA = ("image", "audio", "video")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # clients and templates each use one of these
# Arguments of apply_chat_template, as opposed to variables of the template. One of them replaces the template itself.
_NOT_TEMPLATE_VARIABLES = frozenset({
    "self", "tokenizer", "messages", "conversation", "conversations", "tools", "chat_template", "add_generation_prompt",
    "continue_final_message", "tokenize", "sanitize_control_tokens", "padding", "truncation", "max_length",
    "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs",
})  # fmt: skip
# Characters that tokenizers seldom merge with the text that follows.
_SEPARATORS = ("0", "\n", "\N{SNOWMAN}")


def encode(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("the text is not valid Unicode: it holds half of a surrogate pair.") from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


@functools.lru_cache(1)
def tokenizer_fingerprint(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]


def encode_document(tokenizer: Any, text: str) -> list[int]:
    """With the tokenizer's special tokens, unless the text already starts with BOS."""
    has_bos = bool(tokenizer.bos_token) and text.lstrip().startswith(tokenizer.bos_token)
    return encode(tokenizer, text.lstrip() if has_bos else text, add_special_tokens=not has_bos)


def encode_continuation(tokenizer: Any, prompt: str, text: str) -> list[int]:
    """The tokens in which a model would write `text` after `prompt`.

    Encoded alone, `text` would get SentencePiece's leading space. Encoded after the prompt, it may merge with the
    prompt's last token ("\\n" and "\\nHi" give "\\n\\n", "Hi"), which a model cannot take back. Then a separator stands
    in for the prompt.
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


def render_chat(tokenizer: Any, messages: Conversation, add_generation_prompt: bool = True, **options: Any) -> str:
    """`messages` may be in the form that OpenAI's clients send and log."""
    if not tokenizer.chat_template:
        raise UserError("this model has no chat template. Send a plain prompt, or give one with --chat-template.")
    if isinstance(messages, str) or not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise UserError('a conversation is a list of messages such as {"role": "user", "content": "Hello"}.')

    def render(conversation: list[dict[str, Any]]) -> str:
        return tokenizer.apply_chat_template(
            conversation, tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )

    converted = [_for_template(message, arguments_as_text=False) for message in messages]
    try:
        return render(converted)
    except Exception as error:  # a template can raise anything
        if isinstance(error, TypeError) and any("tool_calls" in message for message in converted):
            with contextlib.suppress(Exception):  # DeepSeek's templates join the arguments to a string
                return render([_for_template(message, arguments_as_text=True) for message in messages])
        raise UserError(f"the chat template refused the conversation: {first_line(error)}") from error


def encode_chat(tokenizer: Any, messages: Conversation, **options: Any) -> list[int]:
    return encode(tokenizer, render_chat(tokenizer, messages, **options), add_special_tokens=False)


def _for_template(message: Mapping[str, Any], arguments_as_text: bool) -> dict[str, Any]:
    """Templates test whether a field is there, so empty ones go. Content is always there."""
    converted = {name: value for name, value in message.items() if value is not None}
    converted["content"] = _joined_text(converted.get("content", ""))
    if converted.get("role") == "developer":
        converted["role"] = "system"
    if reasoning := next(filter(None, map(converted.get, REASONING_FIELDS)), None):
        converted |= dict.fromkeys(REASONING_FIELDS, reasoning)
    calls, older_call = converted.pop("tool_calls", None), converted.pop("function_call", None)
    if older_call and not calls:
        calls = [{"type": "function", "function": older_call}]
    if calls:
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise UserError('tool_calls must be a list of calls such as {"function": {"name": ..., "arguments": ...}}.')
        converted["tool_calls"] = [_converted_call(call, arguments_as_text) for call in calls]
    return converted


def _joined_text(content: Any) -> Any:
    """A template would write a placeholder for an image, and the model would answer about nothing."""
    if not isinstance(content, list):
        return content
    parts = [part if isinstance(part, Mapping) else {} for part in content]
    for part in parts:
        if medium := next((name for name in _MEDIA if part.get(name) or name in str(part.get("type"))), None):
            raise UserError(f"a message holds {medium} content, but only text is served, even by a multimodal model.")
    is_all_text = all(isinstance(part.get("text"), str) for part in parts)
    return "\n".join(part["text"] for part in parts) if is_all_text else content


def _converted_call(call: Mapping[str, Any], arguments_as_text: bool) -> dict[str, Any]:
    """A call holds its name and arguments itself, or under `function`."""
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _converted_arguments(call["function"], arguments_as_text)}
    return _converted_arguments(call, arguments_as_text)


def _converted_arguments(function: Mapping[str, Any], as_text: bool) -> dict[str, Any]:
    if "name" not in function and "arguments" not in function:
        return dict(function)
    arguments = function.get("arguments") or {}
    if as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif not as_text and isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            raise UserError(f"the arguments of a tool call are not valid JSON: {arguments!r:.80}") from None
    return {**function, "arguments": {} if arguments is None else arguments}
