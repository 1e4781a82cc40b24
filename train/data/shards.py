"""The files of stored text: Arrow shards of examples, and a manifest that is written once all the shards exist."""

from __future__ import annotations

import functools
import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...base.errors import UserError
from ...base.files import atomic, read_json
from .examples import REPLY, Example

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# The shards of earlier releases have only the first three columns.
SCHEMA = pa.schema({
    "tokens": pa.list_(pa.int32()),
    "marks": pa.list_(pa.int8()),
    "length": pa.int32(),
    "request": pa.string(),
    "sample": pa.int64(),  # the number of the row that gave the example
    # split.py decides by these hashes which examples are held out.
    "question_hashes": pa.list_(pa.uint64()),
    "first_turn_hash": pa.uint64(),
    "bare_question_hashes": pa.list_(pa.uint64()),
})  # fmt: skip


def as_table(by_sample: Mapping[int, list[Example]]) -> pa.Table:
    rows = [
        vars(example) | {"length": len(example.tokens), "sample": sample}
        for sample in sorted(by_sample)
        for example in by_sample[sample]
    ]
    return pa.Table.from_pylist(rows, SCHEMA)


def as_dataset(examples: list[Example]) -> Any:
    import datasets

    return datasets.Dataset(as_table({0: examples}))


def shard_path(folder: Path, index: int) -> Path:
    return folder / f"{index:06}.arrow"


def save_shard(shard: Path, table: pa.Table) -> None:
    with atomic(shard) as path, pa.ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table.combine_chunks())


def read_shard(shard: Path, samples: range) -> pa.Table:
    """Read the examples of these samples into memory, with every column of `SCHEMA`."""
    contents = shard.read_bytes()
    try:
        table = pa.concat_tables(
            [SCHEMA.empty_table(), pa.ipc.open_stream(contents).read_all()], promote_options="default"
        )
        table.validate(full=True)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{shard} is damaged ({error}). Delete it, and it will be created again.") from error
    if table["sample"].null_count and len(table) == len(samples):  # Each sample must then have given one example.
        table = with_column(table, "sample", samples)
    return table


def with_column(table: pa.Table, name: str, values: Any) -> pa.Table:
    column = values if isinstance(values, pa.ChunkedArray) else pa.array(values, SCHEMA.field(name).type)
    return table.set_column(SCHEMA.get_field_index(name), SCHEMA.field(name), column)


def shard_samples(index: int, size: int, shard_size: int) -> range:
    return range(size)[index * shard_size : (index + 1) * shard_size]


def read_shards(folder: Path, samples: int | None = None, max_length: int | None = None) -> Iterator[pa.Table]:
    """Yield the first `samples` samples of finished text, shard by shard, and cut to `max_length` tokens."""
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {manifest.get('format_version')}. Upgrade drafthead.")
    size, shard_size = manifest["size"], manifest["shard_size"]
    wanted = min(samples or size, size)
    for index in range(math.ceil(wanted / shard_size)):
        shard, own = shard_path(folder, index), shard_samples(index, size, shard_size)
        if not shard.is_file():
            raise UserError(f"{shard} is missing. Run the command that made it again, and it will be created again.")
        table = read_shard(shard, own)
        if own.stop > wanted and table["sample"].null_count:
            table = table.slice(0, wanted - own.start)
        elif own.stop > wanted:
            table = table.filter(pc.field("sample") < wanted)
        yield _cut(table, max_length) if max_length else table


def _cut(table: pa.Table, max_length: int) -> pa.Table:
    """Cut the longer examples, and drop those of them that keep nothing of a reply."""
    is_long = table["length"].to_numpy() > max_length
    if not is_long.any():
        return table
    for name in ("tokens", "marks"):
        table = with_column(table, name, pc.list_slice(table[name], 0, max_length))
    table = with_column(table, "length", pc.list_value_length(table["tokens"]))
    return table.filter([not long or REPLY in marks for long, marks in zip(is_long, table["marks"].to_numpy())])


def open_corpus(folder: Path, samples: int | None = None, max_length: int | None = None) -> Any:
    """Open finished text as one `datasets.Dataset`. It maps a private copy, so the shards may change meanwhile."""
    import datasets

    # The copy is made beside the shards if possible, because the temporary folder may itself be in memory.
    with tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as copy:
        with pa.ipc.new_stream(copy, SCHEMA) as stream:
            for table in read_shards(folder, samples, max_length):
                stream.write_table(table.combine_chunks())
        copy.flush()
        mapping = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    release_pages, batches = functools.partial(mapping.madvise, mmap.MADV_DONTNEED), []
    for batch in pa.ipc.open_stream(pa.py_buffer(mapping)):
        batches.append(batch)
        release_pages()
    # Without a fingerprint, `datasets` would hash every token.
    dataset = datasets.Dataset(pa.Table.from_batches(batches, SCHEMA), fingerprint="corpus")
    dataset.release_pages = release_pages  # type: ignore[attr-defined]
    return dataset


def record_batches(dataset: Any) -> Iterator[pa.RecordBatch]:
    """Yield a dataset's examples a shard at a time. The pages that were read do not stay in the process's memory."""
    for batch in dataset.data.to_batches():
        yield batch
        if release_pages := getattr(dataset, "release_pages", None):
            release_pages()


def example_lengths(dataset: Any) -> np.ndarray:
    lengths = [batch["length"].to_numpy().copy() for batch in record_batches(dataset)]
    return np.concatenate([np.empty(0, np.int32), *lengths])


def usable_examples(lengths: np.ndarray) -> np.ndarray:
    """Return the indices of the examples that are long enough to learn from. The first draft is the third token."""
    return np.flatnonzero(lengths >= 3)


class Selection(NamedTuple):
    """Some examples of a dataset, in its order. `Dataset.select` would read them one at a time, which is slow."""

    dataset: Any
    indices: np.ndarray

    def __getitem__(self, rows: slice) -> dict[str, list[Any]]:  # type: ignore[override]
        return self.dataset[self.indices[rows].tolist()]


def token_chunks(text: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the tokens and the marks of a dataset or a `Selection`, as a pair of flat arrays per shard."""
    dataset, indices = (text.dataset, text.indices) if isinstance(text, Selection) else (text, slice(None))
    is_selected, start = np.zeros(len(dataset), bool), 0
    is_selected[indices] = True
    for batch in record_batches(dataset):
        chosen = batch.select(["tokens", "marks"]).filter(pa.array(is_selected[start : start + len(batch)]))
        yield chosen["tokens"].flatten().to_numpy(), chosen["marks"].flatten().to_numpy()
        start += len(batch)
