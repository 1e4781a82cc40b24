"""Counting what is left out of users' data, and why."""

from __future__ import annotations

from collections import Counter


class Unusable(Exception):
    """A row or a turn to drop. It is counted under `reason`; `detail` is shown for the first."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.detail = detail


class Dropped(Counter[str]):
    """Rows and parts of rows dropped, by reason."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, str] = {}

    def note(self, reason: object, where: str) -> None:
        detail = reason.detail if isinstance(reason, Unusable) else ""
        self[str(reason)] += 1
        self._first.setdefault(str(reason), f"{where}: {detail:.200}" if detail else where)

    def __str__(self) -> str:
        return "; ".join(f"{count} {reason} (first: {self._first[reason]})" for reason, count in self.most_common())
