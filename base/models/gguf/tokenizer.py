"""Reading a GGUF file's tokenizer. transformers builds it, and we correct it where it differs from the original."""

from __future__ import annotations

import json
import logging
from typing import Any

from ...errors import UnavailableError, UserError, first_line
from .file import STAND_IN_NAME, GgufFile

logger = logging.getLogger(__name__)
CONTROL, USER_DEFINED = 3, 4  # token types
# These values of tokenizer.ggml.pre split text as GPT-2 does, either directly or after separating every digit.
_SPLIT_AS_GPT2 = ("default", "gpt-2", "phi-2", "mpt", "olmo")
_SPLIT_DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def read_tokenizer(file: GgufFile) -> Any:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    metadata = file.metadata
    if not (tokens := metadata.get("tokenizer.ggml.tokens")):
        raise UserError(f"the GGUF file {file.path} has no tokenizer. Convert the model again with its tokenizer.")
    try:
        with file.stand_in() as folder:
            built = PreTrainedTokenizerFast.from_pretrained(folder, gguf_file=STAND_IN_NAME)
        description = json.loads(built.backend_tokenizer.to_str())
        if description["model"]["type"] == "BPE":
            _restore_vocabulary(description, tokens, metadata.get("tokenizer.ggml.token_type", []))
        _restore_splitting(description, file)
        backend = Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # transformers and tokenizers raise many kinds of error
        raise UnavailableError(f"transformers cannot load the tokenizer of {file.path}: {first_line(error)}") from error
    ids = {name: metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in _SPECIAL_TOKENS.items()}
    special = {name: tokens[at] for name, at in ids.items() if at is not None and backend.id_to_token(at) is not None}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=metadata.get("tokenizer.chat_template"),
        add_bos_token=metadata.get("tokenizer.ggml.add_bos_token", _adds_bos_by_default(metadata)),
        add_eos_token=metadata.get("tokenizer.ggml.add_eos_token", False),
        **special,
    )


def _adds_bos_by_default(metadata: dict[str, Any]) -> bool:
    is_sentencepiece = metadata.get("tokenizer.ggml.model") == "llama"
    return is_sentencepiece or metadata.get("tokenizer.ggml.pre") in ("llama3", "llama-v3", "llama-bpe", "tekken")


def _restore_vocabulary(description: dict[str, Any], tokens: list[str], types: list[int]) -> None:
    """Restore the original model's vocabulary, so that a head trained for the original fits.

    The converter fills the embedding's spare rows with tokens named [PAD<id>], and transformers appends default special
    tokens. Both are removed. Added tokens get their own spelling back, and are always matched whole.
    """
    model = description["model"]
    spelling = {at: token for token, at in model["vocab"].items() if at < len(tokens) and tokens[at] != f"[PAD{at}]"}
    merged = {"".join(pair) for pair in model["merges"]}  # these are ordinary tokens, whatever the file's label
    added = [at for at, kind in enumerate(types) if kind in (CONTROL, USER_DEFINED) and at in spelling]
    added = [at for at in added if spelling[at] == tokens[at] or spelling[at] not in merged]
    spelling |= {at: tokens[at] for at in added}
    model["vocab"] = {token: at for at, token in spelling.items()}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [
        {"id": at, "content": tokens[at], "special": types[at] == CONTROL, **plain} for at in added
    ]
    description["post_processor"] = None  # it may name a removed token, and is rebuilt from add_bos_token


def _restore_splitting(description: dict[str, Any], file: GgufFile) -> None:
    """Apply the file's rule for splitting text. transformers uses GPT-2's for any rule that it does not know."""
    rule, splitter = file.metadata.get("tokenizer.ggml.pre", "default"), description["pre_tokenizer"]
    if not splitter or splitter["type"] != "ByteLevel" or rule in _SPLIT_AS_GPT2:
        return
    if rule in _SPLIT_DIGITS_FIRST:
        digits = {"type": "Digits", "individual_digits": True}
        description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, splitter]}
    else:
        logger.warning(
            "warning: transformers does not know how %s splits text (%r), so some prompts will be tokenized "
            "differently than in llama.cpp. Upgrade transformers, or send token ids.",
            file.path, rule,
        )  # fmt: skip
