"""The prompts that the target generates for itself when the user gives no data."""

from __future__ import annotations

from ...base.data.chat import encode
from ...base.data.conversations import Dialogue
from ..recipe import DataRecipe
from .examples import Encoder
from .generation import ReplyOrder, Sample

# Stored prompts are reused if they agree in these keys of the recipe. So whatever changes the prompts must be one.
SELF_PROMPT_SETTINGS = ("self_prompt_tokens", "self_prompt_openers")


def self_prompt(encoder: Encoder, data: DataRecipe, number: int, seed: int) -> Sample[Dialogue]:
    """Have the target generate the user's turn of a sample, continuing from one of data.self_prompt_openers."""
    tokenizer, prefix, openers = encoder.tokenizer, encoder.user_prefix, data.self_prompt_openers
    limit = min(data.self_prompt_tokens, (encoder.max_length - len(prefix)) // 3)
    opener = encode(tokenizer, openers[number % len(openers)], add_special_tokens=False)[:limit]
    ending = yield ReplyOrder(prefix + opener, seed, limit, temperature=1.0, kind="prompts")
    text = tokenizer.decode(opener + ending, skip_special_tokens=True)
    return Dialogue([{"role": "user", "content": text.strip()}, None])
