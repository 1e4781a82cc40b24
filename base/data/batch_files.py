"""OpenAI's batch files, which keep requests and their results apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

from ..errors import UserError
from .dropped import Dropped, Unusable
from .logs import Fields, as_object, check_succeeded, lowered
from .text_files import Row


class BatchJoin:
    """Gives each request of OpenAI's batch input files its result from the output and error files beside them."""

    def __init__(self, all_rows: Callable[[], Iterable[Row]], dropped: Dropped) -> None:
        """`all_rows` reads the source once more, and is called only if it holds a batch."""
        self._all_rows, self._dropped = all_rows, dropped

    def joined(self, rows: Iterable[Row]) -> Iterator[Row]:
        for where, row in rows:
            fields = lowered(row) if isinstance(row, Mapping) else {}
            if _is_batch_request(fields):
                yield where, fields | self._result_for(str(fields["custom_id"]), where)
            elif not _is_batch_result(fields):
                yield where, row
            elif not (requests := self._index[0]):
                raise UserError(
                    f"{where}: this is a batch's output file, which holds no prompts. "
                    "Put the batch's input file in one folder with it, and give that folder."
                )
            elif str(fields["custom_id"]) not in requests:
                self._dropped.note("batch results whose request is missing", where)

    def _result_for(self, custom_id: str, where: str) -> Fields:
        requests, results = self._index
        if requests[custom_id] > 1 and custom_id in results:
            self._dropped.note(Unusable("replies to a custom_id that several requests have", custom_id), where)
            return {}
        return results.get(custom_id, {})

    @cached_property
    def _index(self) -> tuple[Counter[str], dict[str, Fields]]:
        """By custom_id: how many requests have it, and its result. A success outweighs an attempt that failed."""
        requests, results = Counter[str](), dict[str, Fields]()
        for _, row in self._all_rows():
            fields = lowered(row) if isinstance(row, Mapping) else {}
            if _is_batch_request(fields):
                requests[str(fields["custom_id"])] += 1
            elif _is_batch_result(fields):
                result = {name: fields.get(name) for name in ("response", "error")}
                try:
                    check_succeeded(result)
                    results[str(fields["custom_id"])] = result
                except Unusable:
                    results.setdefault(str(fields["custom_id"]), result)
        return requests, results


def _is_batch_request(fields: Fields) -> bool:
    return "custom_id" in fields and "response" not in fields and bool(as_object(fields.get("body")))


def _is_batch_result(fields: Fields) -> bool:
    has_only_a_result = "custom_id" in fields and fields.keys() <= {"id", "custom_id", "response", "error"}
    return has_only_a_result and bool("body" in as_object(fields.get("response")) or fields.get("error"))
