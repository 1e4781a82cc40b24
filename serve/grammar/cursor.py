"""A reply's position in its grammar, and the tokens that the grammar allows after any sequence of drafts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .compiler import FORCES_TOO_MUCH, MAX_FORCED_TOKENS, Grammar, describe_error
from .masks import allows, with_tokens, without_tokens

Path = tuple[int, ...]  # A path is a sequence of draft tokens that follows the reply so far.


class _Position(NamedTuple):
    """The position in the grammar that a path leads to."""

    progress: int | None  # This is the progress through the marker, or None once the grammar applies.
    parsed: Path  # These are the path's last tokens, to which the grammar applies.


class _Options(NamedTuple):
    """What may come next at some position."""

    mask: bytes
    forced: int | None  # This is the next token if the grammar leaves no choice.
    error: str | None = None


class GrammarCursor:
    """The state of one reply in its grammar.

    A mask depends only on the tokens before it, so it is the same whether those tokens are drafts or final.

    A stop token is allowed only where the grammar is complete, unless it is also text that the grammar allows.
    `min_tokens` and `ignore_eos` suppress stop tokens for as long as the grammar allows any other token.
    """

    def __init__(self, grammar: Grammar, stop_ids: frozenset[int], min_tokens: int, ignore_eos: bool) -> None:
        self._grammar, self._stop_ids, self._min_tokens = grammar, stop_ids, min_tokens
        self._always_suppressed = grammar.eos_ids if ignore_eos else frozenset()
        self._no_token = bytes(len(grammar.every_token))
        self._matcher = grammar.matcher.deep_copy()
        self._generated = 0
        self._progress = None if grammar.marker is None else 0
        self._final: list[int] = []  # These are the reply's tokens to which the grammar applies.
        self._consumed = 0  # The matcher has consumed this many of them.
        self._ahead: Path = ()  # It has consumed these drafts after them.
        self._options: dict[Path, _Options] = {}  # This cache is cleared whenever the reply grows.

    def advance(self, tokens: Sequence[int]) -> None:
        """Move past `tokens`, which have become part of the reply."""
        self._progress, parsed = self._position_after(tuple(tokens))
        self._final += parsed
        self._generated += len(tokens)
        self._options.clear()

    def allows(self, path: Path, token: int) -> bool:
        """Return whether the reply can continue past `token` after `path`. Only such a token is worth drafting."""
        return allows(self._options_after(path).mask, token) and token not in self._stop_ids

    def forced(self, path: Path) -> int | None:
        """Return the token that must follow `path`, or None if the grammar leaves a choice."""
        return self._options_after(path).forced

    def error(self, path: Sequence[int]) -> str | None:
        """Return the reason why no token can follow `path`, or None if one can."""
        return self._options_after(tuple(path)).error

    def tree_masks(self, tokens: Sequence[int], parents: Sequence[int]) -> list[bytes | None]:
        """Return the mask that follows each node of a draft tree, or None where the reply cannot continue past it."""
        paths: list[Path | None] = [()]
        for token, parent in zip(tokens[1:], parents[1:]):
            parent_path = paths[parent]
            paths.append((*parent_path, token) if parent_path is not None and self.allows(parent_path, token) else None)
        return [None if path is None else self._options_after(path).mask for path in paths]

    def _options_after(self, path: Path) -> _Options:
        if path not in self._options:
            options = self._grammar_options(self._position_after(path))
            suppressed = self._stop_ids if self._generated + len(path) < self._min_tokens else self._always_suppressed
            if suppressed and (others := without_tokens(options.mask, suppressed)) != self._no_token:
                options = options._replace(mask=others)
            self._options[path] = options
        return self._options[path]

    def _position_after(self, path: Path) -> _Position:
        marker, progress = self._grammar.marker, self._progress
        if marker is None or progress is None:
            return _Position(None, path)
        for count, token in enumerate(path, 1):
            progress = marker.progress_after(progress, token)
            if progress == marker.length:
                return _Position(None, path[count:])
        return _Position(progress, ())

    def _grammar_options(self, position: _Position) -> _Options:
        if self._grammar.marker and position.progress is not None:
            return _Options(self._grammar.marker.mask(position.progress), None)
        matcher = self._matcher
        self._move_matcher(position.parsed)
        forced = matcher.compute_ff_tokens()
        if len(forced) > MAX_FORCED_TOKENS:
            return _Options(self._no_token, None, f"the grammar failed: {FORCES_TOO_MUCH}")
        mask = matcher.compute_bitmask()[: len(self._no_token)]
        if matcher.is_error():
            # A matcher cannot recover from an error. Start a new one, since the reply may not take this path.
            self._matcher, self._consumed, self._ahead = self._grammar.matcher.deep_copy(), 0, ()
            return _Options(self._no_token, None, f"the grammar failed: {describe_error(matcher)}")
        if matcher.is_accepting():
            mask = with_tokens(mask, self._stop_ids)
        return _Options(mask, forced[0] if forced else None)

    def _move_matcher(self, parsed: Path) -> None:
        """Move the matcher to the end of the final tokens followed by `parsed`, rolling back as little as possible."""
        wanted, shared = (*self._final[self._consumed :], *parsed), 0
        while shared < min(len(wanted), len(self._ahead)) and wanted[shared] == self._ahead[shared]:
            shared += 1
        self._matcher.rollback(len(self._ahead) - shared)
        for token in wanted[shared:]:
            self._matcher.consume_token(token)
        self._consumed, self._ahead = len(self._final), parsed
