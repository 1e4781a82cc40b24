"""Runs the engine's own lookup along replies that are already known, which needs no model."""

from __future__ import annotations

from collections.abc import Sequence

from ...drafting.lookup.ngram_drafts import Lookup
from ...drafting.policy import CHAINS
from ...grammar.cursor import GrammarCursor
from ...options import EngineOptions
from ...request import Request

MASK_SECONDS = 0.005  # per token; a grammar that needs longer gets few drafts in the engine too


class LookupReplay:
    """Takes replies in the order in which a server would generate them, so each can draft from those before it."""

    def __init__(self, options: EngineOptions) -> None:
        depth = options.num_speculative_tokens
        self._lookup, self._depth = Lookup(options), CHAINS[-1].depth if isinstance(depth, str) else depth

    def drafts_along(
        self, prompt: Sequence[int], reply: Sequence[int], request: Request | None = None
    ) -> list[tuple[int, int]]:
        """Return the grade of the n-gram draft before each token of the reply, and how many of its tokens are right.

        `request` gives the reply's grammar, whose forced tokens are drafts too.
        """
        tokens, cursor, found = list(prompt), None, []
        if request and request.grammar:
            params = request.params
            cursor = GrammarCursor(request.grammar, request.stop_ids, params.min_tokens, bool(params.ignore_eos))
        lookup = self._lookup
        text = lookup.open(tokens, b"", cursor)
        for at, token in enumerate(reply):
            if cursor:
                cursor.budget.seconds = MASK_SECONDS
            chains = lookup.draft([text], self._depth)
            found.append((chains.grades[0], chains.review([reply[at : at + self._depth]])[0]))
            lookup.index([text])
            tokens.append(token)
            if cursor:
                cursor.advance([token])
        lookup.close(text)
        return found
