"""Token masks. A mask is a set of tokens stored as bytes, in which token t is bit t % 8 of byte t // 8."""

from __future__ import annotations

from collections.abc import Iterable


def mask_size(vocab_size: int) -> int:
    """Return the size of a mask in bytes. Masks are padded to whole 32-bit words."""
    return 4 * -(-vocab_size // 32)


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def with_tokens(mask: bytes, tokens: Iterable[int]) -> bytes:
    changed = bytearray(mask)
    for token in tokens:
        changed[token >> 3] |= 1 << (token & 7)
    return bytes(changed)


def without_tokens(mask: bytes, tokens: Iterable[int]) -> bytes:
    changed = bytearray(mask)
    for token in tokens:
        changed[token >> 3] &= ~(1 << (token & 7))
    return bytes(changed)
