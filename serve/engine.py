"""The Python API for generation."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence, Set
from contextlib import closing
from numbers import Number
from typing import Any

from ..base.data.chat import Conversation, encode, encode_chat
from ..base.errors import UserError
from ..heads.modules import Head
from .core import EngineCore
from .loading import Models, Name
from .options import EngineOptions
from .params import SamplingParams
from .request import Output, Request
from .startup import MakeDrafter, model_drafter

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
_PROMPT_KINDS = "a string, token ids, a tokenizer's output, or {'prompt': ...} or {'prompt_token_ids': ...}"


class Engine(EngineCore):
    """Generates text with `target`, drafting with a head or a draft model, and with n-gram lookup.

    `target` may be None if the head records which model it was trained for. It may also be a `Models` object, whose
    weights several engines then share. `options` are the other fields of `EngineOptions`.
    """

    def __init__(
        self,
        target: Name | Models | None = None,
        head: Name | Head | None = None,
        draft_model: Name | None = None,
        lookup: bool = True,
        num_speculative_tokens: int | str = "auto",
        tree_nodes: int | str = "auto",
        *,
        drafter: MakeDrafter = model_drafter,
        **options: Any,
    ) -> None:
        drafting = {"lookup": lookup, "num_speculative_tokens": num_speculative_tokens, "tree_nodes": tree_nodes}
        settings = EngineOptions.parse(options | drafting)
        if not isinstance(target, Models):
            target = Models(target, head, draft_model, settings)
        elif head is not None or draft_model is not None:
            raise UserError("loaded models already include their drafter. Use Models.with_head to change it.")
        super().__init__(target, settings, drafter)

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Output]:
        """Return one result per prompt, in order. `params` is one object for all prompts, or a list with one each."""
        batch = _unpack_prompts(prompts)
        each = list(params) if isinstance(params, Sequence) else [params] * len(batch)  # type: ignore[list-item]
        if len(each) != len(batch):
            raise UserError(f"there are {len(batch)} prompts but {len(each)} SamplingParams. Give one, or one each.")
        return self.complete([self._request(prompt, settings) for prompt, settings in zip(batch, each)])

    def chat(
        self, conversations: Conversation | Sequence[Conversation], params: Params = None, **template_options: Any
    ) -> list[Output]:
        """Return one result per list of messages. `template_options` go to the chat template."""
        batch: Any = [conversations] if conversations and isinstance(conversations[0], Mapping) else conversations
        return self.generate([encode_chat(self.tokenizer, messages, **template_options) for messages in batch], params)

    def stream(
        self, prompt: Prompt | Conversation, params: SamplingParams | None = None
    ) -> Generator[Output, None, None]:
        """Yield what each round adds to the reply. Closing the iterator aborts the request."""
        given: Any = prompt
        is_chat = isinstance(given, Sequence) and given and isinstance(given[0], Mapping) and "role" in given[0]
        tokens = encode_chat(self.tokenizer, given) if is_chat else _unpack_prompt(given)
        return self._stream(self._request(tokens, params))

    def _request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        tokens = encode(self.tokenizer, prompt) if isinstance(prompt, str) else prompt
        return self.intake.new_request(tokens, params or SamplingParams())

    def _stream(self, request: Request) -> Generator[Output, None, None]:
        with closing(self.run([request])) as deltas:
            for delta in deltas:
                yield Output().extend(delta)


def _unpack_prompts(given: Any) -> list[str | list[Any]]:
    """Take one prompt or several out of a list, an array, a tensor or a tokenizer's output.

    Each prompt is returned as a string or a list. The ids in a list are checked later, by `Intake`.
    """
    unpacked = _unpack(given)
    if isinstance(unpacked, str) or _holds_ids(unpacked):
        return [unpacked]
    return [_unpack_prompt(prompt) for prompt in unpacked]


def _unpack_prompt(given: Any) -> str | list[Any]:
    unpacked = _unpack(given)
    if isinstance(unpacked, str) or not unpacked or _holds_ids(unpacked):
        return unpacked
    if len(unpacked) == 1:  # a batch of one, as from return_tensors="pt"
        return _unpack_prompt(unpacked[0])
    raise UserError(f"{given!r:.60} is not one prompt. A prompt is {_PROMPT_KINDS}.")


def _holds_ids(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], Number)


def _unpack(given: Any) -> str | list[Any]:
    if isinstance(given, str):
        return given
    if isinstance(given, Mapping):
        return _unpack_mapping(given)
    if isinstance(given, bytes | bytearray | Set) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise UserError(f"{given!r:.60} is not a prompt. A prompt is {_PROMPT_KINDS}.")
    items = given.tolist() if hasattr(given, "tolist") else given
    return [item.item() if getattr(item, "ndim", None) == 0 else item for item in items]


def _unpack_mapping(given: Mapping[Any, Any]) -> str | list[Any]:
    if given.keys() in ({"prompt"}, {"prompt_token_ids"}):  # the forms that vLLM takes
        return _unpack(*given.values())
    if "role" in given:
        raise UserError("a message is not a prompt. Give conversations to chat(), or to stream().")
    if "input_ids" not in given:
        raise UserError(f"a mapping with the keys {list(given)!r:.60} is not a prompt. A prompt is {_PROMPT_KINDS}.")
    rows = _unpack_prompts(given["input_ids"])
    if given.get("attention_mask") is None:
        return rows
    masks = _unpack_prompts(given["attention_mask"])
    if list(map(len, masks)) != list(map(len, rows)):
        raise UserError("attention_mask and input_ids differ in shape.")
    return [[token for token, is_real in zip(row, mask) if is_real] for row, mask in zip(rows, masks)]
