"""A reply's position in its grammar, and the tokens that the grammar allows after any sequence of drafts."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .compiler import Grammar
from .masks import allows, with_tokens, without_tokens
from .matcher import FULL_LIMITS, LOW_LIMITS, Matcher, Options

Path = tuple[int, ...]  # A path is a sequence of draft tokens that follows the reply so far.
# These times are CPU time, so that a busy machine does not change them.
QUICK_SECONDS = 0.01  # After a mask that took longer, the next one is not computed on the engine's thread.
MASK_SECONDS = 2  # A mask that takes longer ends its reply.


@dataclass
class MaskBudget:
    """The time that the engine's thread may still spend on masks in this step. All cursors draw on one budget."""

    seconds: float = 0.0


class _Position(NamedTuple):
    """The position in the grammar that a path leads to."""

    progress: int | None  # This is the progress through the marker, or None once the grammar applies.
    parsed: Path  # These are the path's last tokens, to which the grammar applies.


class GrammarCursor:
    """The state of one reply in its grammar.

    A mask depends only on the tokens before it, so it is the same whether those tokens are drafts or final. A round
    needs the mask that follows the reply, which `prepare` computes. Masks for drafts are computed only while there is
    time, and a draft without one is not accepted.

    If the matcher fails for any reason, the reply is called costly. It then gets a new matcher with the full limits,
    which computes the mask of each final token in order, and never that of a draft. Only that matcher's failure ends
    the reply, so the end does not depend on the drafts.

    A stop token is allowed only where the grammar is complete, unless it is also text that the grammar allows.
    `min_tokens` and `ignore_eos` suppress stop tokens for as long as the grammar allows any other token.
    """

    def __init__(self, grammar: Grammar, stop_ids: frozenset[int], min_tokens: int, ignore_eos: bool) -> None:
        self.budget = MaskBudget()
        self.expected_seconds = grammar.start_seconds  # This is how long the next mask is likely to take.
        self.is_costly = False
        self._grammar, self._stop_ids, self._min_tokens = grammar, stop_ids, min_tokens
        self._always_suppressed = grammar.vocabulary.eos_ids if ignore_eos else frozenset()
        self._no_token = bytes(len(grammar.vocabulary.every_token))
        self._matcher: Matcher | None = None
        self._generated = 0
        self._progress = grammar.progress
        self._final: list[int] = []  # These are the reply's tokens to which the grammar applies.
        self._consumed = 0  # The matcher has consumed this many of them.
        self._ahead: Path = ()  # It has consumed these drafts after them.
        self._replayed = 0  # A costly reply's matcher has computed the masks before this many of them.
        self._options: dict[Path, Options] = {}  # This cache is cleared whenever the reply grows.

    @property
    def is_ready(self) -> bool:
        return () in self._options

    @property
    def has_time(self) -> bool:
        """Return whether the engine's thread may compute another mask for this reply."""
        return self.budget.seconds > 0 and self.expected_seconds <= QUICK_SECONDS and not self.is_costly

    def prepare(self, in_background: bool) -> None:
        """Work toward the mask that follows the reply. Call this until `is_ready`, on one thread at a time."""
        if self.is_costly and self._progress is None:
            self._replay()
        else:
            self._compute((), in_background)

    def advance(self, tokens: Sequence[int]) -> None:
        """Move past `tokens`, which have become part of the reply."""
        self._progress, parsed = self._position_after(tuple(tokens))
        self._final += parsed
        self._generated += len(tokens)
        known = self._options.get(tuple(tokens))  # Lookup may have guessed further than the round's depth.
        self._options = {} if known is None or self.is_costly else {(): known}

    def allows(self, path: Path, token: int) -> bool:
        """Return whether the reply can continue past `token` after `path`. Only such a token is worth drafting.

        The device is idle while drafts are chosen, so this computes no mask. The masks still have the last word.
        """
        if token in self._stop_ids or not allows(self._grammar.vocabulary.every_token, token):
            return False
        if path in self._options or self._position_after(path).progress is not None:
            return self._mask_allows(path, token)
        return self._ask(path, lambda matcher: matcher.accepts(token))

    def forced(self, path: Path) -> int | None:
        """Return the token that must follow `path`, or None if the grammar leaves a choice or there is no time."""
        if path not in self._options and not self._ask(path, Matcher.forces_text):
            return None
        options = self._options_after(path)  # The mask of forced text is quick to compute.
        return None if options is None else options.forced

    def error(self, path: Sequence[int]) -> str | None:
        """Return the reason why no token can follow `path`, which a round has accepted, or None if one can."""
        error = self._options[tuple(path)].error
        return error and f"the grammar failed: {error}"

    def tree_masks(self, tokens: Sequence[int], parents: Sequence[int]) -> list[bytes | None]:
        """Return the mask that follows each node of a draft tree, or None for a node that must not be accepted."""
        paths: list[Path | None] = [()]
        for token, parent in zip(tokens[1:], parents[1:]):
            parent_path = paths[parent]
            if parent_path is not None and token not in self._stop_ids and self._mask_allows(parent_path, token):
                paths.append((*parent_path, token))
            else:
                paths.append(None)
        options = [None if path is None else self._options_after(path) for path in paths]
        return [None if each is None else each.mask for each in options]

    def _mask_allows(self, path: Path, token: int) -> bool:
        options = self._options_after(path)
        return options is not None and allows(options.mask, token)

    def _ask(self, path: Path, question: Callable[[Matcher], bool]) -> bool:
        """Ask the matcher about the position after `path`. The answer is no if there is no time, or before a marker."""
        position = self._position_after(path)
        if position.progress is not None or not self.has_time:
            return False
        started = time.thread_time()
        matcher = self._started_matcher(in_background=False)
        self._move(matcher, len(self._final), position.parsed, in_background=False)
        answer, seconds = question(matcher), time.thread_time() - started
        self.budget.seconds -= seconds
        self.expected_seconds = max(self.expected_seconds, seconds)
        if matcher.error:
            self.is_costly, self._matcher = True, None
        return answer and not self.is_costly

    def _options_after(self, path: Path) -> Options | None:
        if path not in self._options and self.has_time:
            self._compute(path, in_background=False)
        return self._options.get(path)

    def _compute(self, path: Path, in_background: bool) -> None:
        """Compute the options after `path` under the low limits, or else find that the reply is costly."""
        marker, position = self._grammar.marker, self._position_after(path)
        started = time.thread_time()
        if marker and position.progress is not None:
            self._keep(path, Options(marker.mask(position.progress)))
            if in_background and self._matcher is None and not self.is_costly:
                self._match(0, (), in_background)  # Once a slow grammar is compiled, the free text can be drafted.
            return
        options = self._match(len(self._final), position.parsed, in_background)
        if not in_background:
            self.budget.seconds -= time.thread_time() - started
        assert self._matcher is not None
        # Which limit is met first depends on the drafts, so any failure except a timeout is left to the replay.
        if self._matcher.error or (options.error and self.expected_seconds <= MASK_SECONDS):
            self.is_costly, self._matcher = True, None
        else:
            self._keep(path, options)

    def _replay(self) -> None:
        """Compute a costly reply's masks in order, up to the one that follows the reply or until its turn is over."""
        started = time.thread_time()
        while not self.is_ready and time.thread_time() - started < QUICK_SECONDS:
            options = self._match(self._replayed, (), in_background=True)
            assert self._matcher is not None
            if error := options.error or self._matcher.error:
                self._keep((), Options(self._no_token, error=error))
            elif self._replayed == len(self._final):
                self._keep((), options)
            self._replayed += 1

    def _match(self, final: int, drafts: Path, in_background: bool) -> Options:
        """Return the matcher's options after that many final tokens followed by `drafts`."""
        matcher, started = self._started_matcher(in_background), time.thread_time()
        self._move(matcher, final, drafts, in_background)
        options = matcher.options()
        if options.forced is not None and options.forced not in self._stop_ids:
            # llguidance reports a limit that it passed while it looked for forced text only at the next token.
            matcher.consume(options.forced, in_background)
            self._ahead += (options.forced,)
        self.expected_seconds = time.thread_time() - started
        if self.expected_seconds > MASK_SECONDS:
            return Options(self._no_token, error=f"a mask took more than {MASK_SECONDS} seconds. Simplify it.")
        return options

    def _started_matcher(self, in_background: bool) -> Matcher:
        if self._matcher is None:
            grammar = self._grammar
            self._matcher = Matcher(grammar.vocabulary, grammar.text, FULL_LIMITS if self.is_costly else LOW_LIMITS)
            self._consumed, self._ahead = 0, ()
            for token in grammar.prefix:
                self._matcher.consume(token, in_background)
        return self._matcher

    def _move(self, matcher: Matcher, final: int, drafts: Path, in_background: bool) -> None:
        """Put the matcher after that many final tokens followed by `drafts`."""
        wanted, shared = (*self._final[self._consumed : final], *drafts), 0
        while shared < min(len(wanted), len(self._ahead)) and wanted[shared] == self._ahead[shared]:
            shared += 1
        matcher.rollback(len(self._ahead) - shared)
        for token in wanted[shared:]:
            matcher.consume(token, in_background)
        self._consumed, self._ahead = final, drafts

    def _keep(self, path: Path, options: Options) -> None:
        """Apply the rules for stop tokens, and store the options."""
        mask = with_tokens(options.mask, self._stop_ids) if options.is_complete else options.mask
        suppressed = self._stop_ids if self._generated + len(path) < self._min_tokens else self._always_suppressed
        if suppressed and (others := without_tokens(mask, suppressed)) != self._no_token:
            mask = others
        self._options[path] = options._replace(mask=mask)

    def _position_after(self, path: Path) -> _Position:
        marker, progress = self._grammar.marker, self._progress
        if marker is None or progress is None:
            return _Position(None, path)
        for count, token in enumerate(path, 1):
            progress = marker.progress_after(progress, token)
            if progress == marker.length:
                return _Position(None, path[count:])
        return _Position(progress, ())
