"""What a folder says about its tokenizer, but transformers' tokenizers do not act on by themselves."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import read_json

_MISTRAL_FAMILIES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


def is_tekken(folder: Path, config: Any) -> bool:
    """Return whether the folder holds Mistral's byte-level tokenizer, whose older copies split text wrongly.

    `fix_mistral_regex` must be given only then. transformers would also apply it to a model of Mistral's architecture
    that has Llama 3's or Qwen's tokenizer, or an extended SentencePiece one, and so break it.
    """
    if config.model_type not in _MISTRAL_FAMILIES or not (folder / "tokenizer.json").exists():
        return False
    match read_json(folder / "tokenizer.json"):
        case {"pre_tokenizer": {"pretokenizers": [{"type": "Split"}, {"type": "ByteLevel"}]}, "model": {"vocab": ids}}:
            return isinstance(ids, dict) and max(ids.get("<s>", 3), ids.get("</s>", 3)) < 3
    return False


def processor_template(folder: Path) -> str | None:
    """Return the chat template that a multimodal model's processor saved, if there is one."""
    for path in (folder / "chat_template.json", folder / "processor_config.json"):
        template = read_json(path).get("chat_template") if path.exists() else None
        if template and not isinstance(template, str):
            raise UserError(f"chat_template in {path} must be a string that holds a Jinja template.")
        if template:
            return template
    return None
