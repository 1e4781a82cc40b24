"""Drafting a batch's next tokens on the host, from n-gram matches and from the tokens that grammars force."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from ...grammar.cursor import GrammarCursor
from ...options import EngineOptions
from .chains import FewChains, ManyChains, NgramChains
from .hit_rates import HitRates
from .ngrams import NgramTable, Region, Span

FEW_REQUESTS = 2  # up to this many get their drafts in plain Python
INDEXED_PER_ROUND = 2048  # a long prompt is indexed over several rounds, so that it stalls no other request
SHARED_SLOTS = 2**20
SLOTS_PER_NGRAM = 4  # a request's own region has at least this many, so that few of its n-grams collide
LEAST_OWN_SLOTS = 2**13


@dataclass(eq=False, slots=True)
class Text:
    """A request as lookup sees it. Its owner may append to `tokens`, and may shorten them just before closing it."""

    tokens: list[int]
    salt: int  # a hash of its partition, which only the holders of its cache salt know
    cursor: GrammarCursor | None
    shared: int  # the tokens before this are in the shared region, or belong to the prompt, which is never shared
    indexed: int = 1  # the tokens before this are in its own region
    region: Region | None = None


class Lookup:
    """Indexes each request's text in a region of its own, and all replies in a shared region of fixed size.

    The same text has a different hash in each partition of the shared region, so one partition never finds another's
    replies. `table` is None if lookup is off, and then only grammars give drafts.
    """

    def __init__(self, options: EngineOptions) -> None:
        self.table = table = (
            NgramTable(options.prompt_lookup_min, options.prompt_lookup_max) if options.lookup else None
        )
        self.hit_rates = HitRates(table.lengths if table else ())
        self._shares = bool(options.shared_lookup)
        self._replies = table.allocate(SHARED_SLOTS if self._shares else 2) if table else Region(0, 0)
        self._last_tokens: list[Span] = []  # the ends of closed replies, which the next call of `index` shares

    def open(self, prompt: list[int], partition: bytes, cursor: GrammarCursor | None) -> Text:
        """Start following a list of tokens, which so far holds only the prompt."""
        salt = int.from_bytes(hashlib.blake2b(partition, digest_size=8).digest(), signed=True)
        return Text(prompt, salt, cursor, shared=len(prompt))

    def close(self, text: Text) -> None:
        if self.table and text.region:
            self.table.free(text.region)
            self._last_tokens += self._unshared([text])
            text.region = None

    def forget_replies(self) -> None:
        self._last_tokens.clear()
        if self.table:
            self.table.clear(self._replies)

    def index(self, texts: Sequence[Text]) -> None:
        """Index the tokens that the texts have gained. Drafts do not need this to be up to date."""
        if self.table is None:
            return
        behind = [text for text in texts if text.indexed < len(text.tokens) or text.region is None]
        regions = [self._with_room(self.table, text) for text in behind]  # this may move the other regions
        spans, self._last_tokens = self._last_tokens + self._unshared(behind), []
        for text, region in zip(behind, regions):
            start, text.indexed = text.indexed, min(len(text.tokens), text.indexed + INDEXED_PER_ROUND)
            spans.append(Span(text.tokens, start, text.indexed, region.address(0)))
        if spans:
            self.table.add(spans)

    def _with_room(self, table: NgramTable, text: Text) -> Region:
        """Return the text's region, after making it large enough for all its tokens."""
        wanted = len(text.tokens) * len(table.lengths) * SLOTS_PER_NGRAM
        if text.region is None:
            text.region = table.allocate(max(1 << wanted.bit_length(), LEAST_OWN_SLOTS))
        elif text.region.size < wanted:
            text.region = table.doubled(text.region)
        return text.region

    def _unshared(self, texts: Sequence[Text]) -> list[Span]:
        """Return the parts of the replies that the shared region lacks, and count them as shared."""
        spans = []
        for text in texts:
            if self._shares and text.shared < len(text.tokens):
                # The shared region was allocated first, so it never moves and the span may wait.
                spans.append(Span(text.tokens, text.shared, len(text.tokens), self._replies.address(text.salt)))
                text.shared = len(text.tokens)
        return spans

    def draft(self, texts: Sequence[Text], depth: int) -> NgramChains:
        """Return the texts' drafts of up to `depth` tokens. A text that has never been indexed is indexed first."""
        table, cursors = self.table, [text.cursor for text in texts]
        if table and (new := [text for text in texts if text.region is None]):
            self.index(new)
        recent = [table.context(text.tokens, end := len(text.tokens), end) if table else [] for text in texts]
        _, shift, offset = self._replies.address(0)
        addresses = [(text.region.address(0), (text.salt, shift, offset)) for text in texts if text.region]
        kind = FewChains if len(texts) <= FEW_REQUESTS else ManyChains
        chains = kind(table, self.hit_rates, recent, addresses, cursors)
        chains.extend(depth)
        return chains
