"""A model's vocabulary as llguidance sees it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...base.errors import UserError, first_line
from ...base.models.source import ModelSource
from .masks import allows, mask_size, with_tokens

if TYPE_CHECKING:
    from llguidance import LLTokenizer

SPECIAL = b"\xff"  # llguidance takes a token that starts with this byte for a special one, which matches no text
LONGEST_FORCED_TEXT = 2**16  # in bytes; a grammar that forces more is refused, so the text's tokens do not matter


class Vocabulary:
    """Indexes the model's tokens, which takes about a second and holds the GIL.

    llguidance takes every added token of the form <...> for a special token. But some of them, such as Qwen's <think>,
    are plain text in a reply. Each of those gets an alias beyond the model's last id, which llguidance takes for text.
    So a grammar can name the token, as `<think>` or `<[id]>`, and can also match it wherever it allows that text.
    """

    def __init__(self, source: ModelSource) -> None:
        try:
            from llguidance.hf import from_tokenizer
        except ImportError:
            raise UserError("structured output needs llguidance. Install it: pip install llguidance") from None

        vocab_size, known = source.text_config.vocab_size, set(source.tokenizer.get_vocab().values())
        eos_ids = sorted(token for token in source.eos_token_ids if token < vocab_size)
        if not eos_ids:
            raise UserError(f"structured output needs an EOS token to end a reply with, but {source.name} has none.")
        plain = [
            token
            for token, added in sorted(source.tokenizer.added_tokens_decoder.items())
            if not added.special and added.content.startswith("<") and added.content.endswith(">")
            if token < vocab_size and token not in eos_ids
        ]
        first_alias = 8 * mask_size(max(vocab_size, max(known) + 1))
        try:
            # Slices only make masks faster, so a tokenizer that computes no masks needs none.
            tokenizer = from_tokenizer(source.tokenizer, first_alias, eos_ids, [] if plain else None)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # llguidance panics on a very long token, and a panic is not an Exception.
            message = f"structured output does not work with the tokenizer of {source.name}: {first_line(error)}"
            raise UserError(message) from None
        self.eos_ids = frozenset(eos_ids)
        # These are the bytes of each of the model's tokens. Padding tokens have none.
        self.spellings = [tokenizer.decode_bytes([token]) if token in known else b"" for token in range(vocab_size)]
        # This mask allows every token that both the model and its tokenizer have.
        self.every_token = with_tokens(bytes(mask_size(vocab_size)), (token for token in known if token < vocab_size))
        self.aliases = {token: alias for alias, token in enumerate(plain, first_alias)}
        self.tokenizer = _AliasedTokens(tokenizer, self.aliases).indexed(eos_ids) if plain else tokenizer
        self._original, self._alias_offset = tokenizer, first_alias // 8
        self._aliased_masks: dict[bytes, int] = {}

    def encode(self, text: str) -> list[int]:
        """Return the model's tokens for a text in which special tokens are spelled out."""
        return self._original.tokenize_str(text, parse_special=True)

    def model_mask(self, mask: bytes) -> bytes:
        """Convert a mask of llguidance's to one over the model's tokens."""
        own, of_aliases = mask[: len(self.every_token)], mask[self._alias_offset :]
        if not any(of_aliases):
            return own
        if (more := self._aliased_masks.get(of_aliases)) is None:
            allowed = (token for token, alias in self.aliases.items() if allows(mask, alias))
            more = int.from_bytes(with_tokens(bytes(len(own)), allowed))
            self._aliased_masks = {of_aliases: more}  # it stays the same throughout a string
        return (int.from_bytes(own) | more).to_bytes(len(own))


class _AliasedTokens:
    """A tokenizer with aliases appended, in the form that llguidance's `TokenizerWrapper` takes."""

    bos_token_id = None

    def __init__(self, original: LLTokenizer, aliases: dict[int, int]) -> None:
        self._original, self._aliases, self.eos_token_id = original, aliases, original.eos_token
        self.tokens = [
            (SPECIAL if original.is_special_token(token) else b"") + original.decode_bytes([token])
            for token in range(original.vocab_size)
        ]
        self.tokens += [original.decode_bytes([token]) for token in aliases]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize the text that a grammar forces."""
        tokens = self._original.tokenize_bytes(text[:LONGEST_FORCED_TEXT])
        return [self._aliases.get(token, token) for token in tokens]

    def indexed(self, eos_ids: Sequence[int]) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        indexed = LLTokenizer(TokenizerWrapper(self), eos_token=list(eos_ids))
        self.tokens = []
        return indexed
