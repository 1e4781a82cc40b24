"""One reply's place in its grammar, and what the grammar allows after any drafts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .compiler import FORCES_TOO_MUCH, MAX_FORCED_TOKENS, Grammar, describe_error
from .masks import allows, with_tokens, without_tokens

Path = tuple[int, ...]  # drafts that follow the reply so far


class _Place(NamedTuple):
    """Where a path leads."""

    progress: int | None  # through the marker, while the text is still free
    parsed: Path  # the end of the path that the grammar applies to


class _Options(NamedTuple):
    mask: bytes
    forced: int | None  # the next token, if the grammar leaves no choice
    error: str | None = None


class GrammarCursor:
    """A mask depends only on the tokens before it, so it is the same whether they are drafts or final.

    A stop token may come only where the grammar is complete, unless it is also text that the grammar allows.
    `min_tokens` and `ignore_eos` hold stop tokens back for as long as the grammar has anything else to offer.
    """

    def __init__(self, grammar: Grammar, stop_ids: frozenset[int], min_tokens: int, ignore_eos: bool) -> None:
        self._grammar, self._stop_ids, self._min_tokens = grammar, stop_ids, min_tokens
        self._always_held = grammar.eos_ids if ignore_eos else frozenset()
        self._no_token = bytes(len(grammar.every_token))
        self._matcher = grammar.matcher.deep_copy()
        self._generated = 0
        self._progress = None if grammar.marker is None else 0
        self._final: list[int] = []  # the reply's tokens that the grammar applies to
        self._consumed = 0  # how many of them the matcher has taken
        self._ahead: Path = ()  # what it has taken after those
        self._options: dict[Path, _Options] = {}  # since the reply last grew

    def advance(self, tokens: Sequence[int]) -> None:
        """`tokens` have become final."""
        self._progress, parsed = self._place(tuple(tokens))
        self._final += parsed
        self._generated += len(tokens)
        self._options.clear()

    def allows(self, path: Path, token: int) -> bool:
        """Whether the reply can go on through `token`, and so whether that is worth drafting."""
        return allows(self._options_after(path).mask, token) and token not in self._stop_ids

    def forced(self, path: Path) -> int | None:
        return self._options_after(path).forced

    def error(self, path: Sequence[int]) -> str | None:
        """Why nothing may follow `path`, if that is so."""
        return self._options_after(tuple(path)).error

    def tree_masks(self, tokens: Sequence[int], parents: Sequence[int]) -> list[bytes | None]:
        """The mask of each node, from its own ancestors; None for a node that the reply cannot go on through."""
        paths: list[Path | None] = [()]
        for token, parent in zip(tokens[1:], parents[1:]):
            above = paths[parent]
            paths.append((*above, token) if above is not None and self.allows(above, token) else None)
        return [None if path is None else self._options_after(path).mask for path in paths]

    def _options_after(self, path: Path) -> _Options:
        if path not in self._options:
            options = self._grammar_options(self._place(path))
            held = self._stop_ids if self._generated + len(path) < self._min_tokens else self._always_held
            if held and (others := without_tokens(options.mask, held)) != self._no_token:
                options = options._replace(mask=others)
            self._options[path] = options
        return self._options[path]

    def _place(self, path: Path) -> _Place:
        marker, progress = self._grammar.marker, self._progress
        if marker is None or progress is None:
            return _Place(None, path)
        for count, token in enumerate(path, 1):
            progress = marker.progress_after(progress, token)
            if progress == marker.length:
                return _Place(None, path[count:])
        return _Place(progress, ())

    def _grammar_options(self, place: _Place) -> _Options:
        if self._grammar.marker and place.progress is not None:
            return _Options(self._grammar.marker.mask(place.progress), None)
        matcher = self._matcher
        self._move_matcher(place.parsed)
        forced = matcher.compute_ff_tokens()
        if len(forced) > MAX_FORCED_TOKENS:
            return _Options(self._no_token, None, f"the grammar failed: {FORCES_TOO_MUCH}")
        mask = matcher.compute_bitmask()[: len(self._no_token)]
        if matcher.is_error():
            # A matcher never leaves an error, but this path may be a draft that the reply does not take.
            self._matcher, self._consumed, self._ahead = self._grammar.matcher.deep_copy(), 0, ()
            return _Options(self._no_token, None, f"the grammar failed: {describe_error(matcher)}")
        if matcher.is_accepting():
            mask = with_tokens(mask, self._stop_ids)
        return _Options(mask, forced[0] if forced else None)

    def _move_matcher(self, parsed: Path) -> None:
        """To the end of the final tokens and then `parsed`, going back only as far as it has strayed from those."""
        wanted, shared = (*self._final[self._consumed :], *parsed), 0
        while shared < min(len(wanted), len(self._ahead)) and wanted[shared] == self._ahead[shared]:
            shared += 1
        self._matcher.rollback(len(self._ahead) - shared)
        for token in wanted[shared:]:
            self._matcher.consume_token(token)
        self._consumed, self._ahead = len(self._final), parsed
