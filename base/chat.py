"""Prompts and conversations to token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .errors import UserError, first_line

Conversation = Sequence[Mapping[str, Any]]


def encode(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("the text is not valid Unicode: it holds half of a surrogate pair.") from None
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def render_chat(tokenizer: Any, messages: Conversation, add_generation_prompt: bool = True, **options: Any) -> str:
    if not tokenizer.chat_template:
        raise UserError("this model has no chat template. Send a plain prompt, or give one with --chat-template.")
    if isinstance(messages, str) or not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise UserError('a conversation is a list of messages such as {"role": "user", "content": "Hello"}.')
    try:
        return tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )
    except Exception as error:  # a template can raise anything
        raise UserError(f"the chat template refused the conversation: {first_line(error)}") from error


def encode_chat(tokenizer: Any, messages: Conversation, **options: Any) -> list[int]:
    return encode(tokenizer, render_chat(tokenizer, messages, **options), add_special_tokens=False)
