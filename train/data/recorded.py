"""The rows that a run takes from a server's records. They are held in memory, since the server goes on deleting."""

from __future__ import annotations

import heapq
import logging
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...base.data.conversations import Dialogue
from ...base.data.dropped import Dropped
from ...base.data.records import Record, RecordsHeader, check_no_selection, read_records
from ...base.errors import UserError
from ...base.models.source import ModelSource
from ..recipe import DataRecipe
from .examples import REPLY

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordedRows:
    header: RecordsHeader
    records: list[Record]  # newest first, and cut to data.max_length

    @classmethod
    def newest(
        cls, folder: Path, header: RecordsHeader, count: int | None, max_length: int, vocab_size: int, dropped: Dropped
    ) -> RecordedRows:
        def usable() -> Iterator[Record]:
            for where, record in read_records(folder, dropped):
                if record.reply_start > max_length - 2:
                    dropped.note(f"with a prompt that fills data.max_length ({max_length})", where)
                elif max(record.tokens) >= vocab_size:
                    dropped.note("with token ids outside the vocabulary", where)
                else:
                    yield replace(record, tokens=record.tokens[:max_length])

        records = list(usable()) if count is None else heapq.nlargest(count, usable(), key=_age_order)
        if not records and not dropped:
            raise UserError(f"{folder} holds no records yet. Send the server some requests first.")
        return cls(header, sorted(records, key=_age_order, reverse=True))

    @classmethod
    def of_stored_text(cls, header: RecordsHeader, dataset: Any, count: int | None) -> RecordedRows:
        """A record became one example, so the text that a run stored gives its records back, but for ids and times."""
        rows = dataset.take(min(count or len(dataset), len(dataset)))
        records = [Record("", 0.0, array("I", row["tokens"]), row["marks"].index(REPLY)) for row in rows]
        return cls(header, records)

    def dialogues(self) -> Iterator[Dialogue]:
        return (Dialogue.of_record(record, self.header) for record in self.records)


def checked_header(folder: Path, data: DataRecipe, source: ModelSource) -> RecordsHeader:
    check_no_selection(folder, data.column, data.split, data.subset)
    header = RecordsHeader.read(folder)
    header.check_tokenizer(source.tokenizer_fingerprint)
    if header.target != source.recorded_name and header.has_other_weights(source.fingerprint):
        logger.warning(
            "warning: the replies in %s are those of %s, and a head learns best from its own target's.",
            folder, header.target,
        )  # fmt: skip
    return header


def _age_order(record: Record) -> tuple[float, str]:
    return record.time, record.id
