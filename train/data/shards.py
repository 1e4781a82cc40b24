"""The stored text: Arrow shards of examples, and a manifest that is written once all the shards exist."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...base.errors import UserError
from ...base.files import atomic, map_copies, read_json
from .examples import Example

FORMAT_VERSION = 1
_SCHEMA = pa.schema({"tokens": pa.list_(pa.int32()), "marks": pa.list_(pa.int8()), "length": pa.int32()})
_REQUEST = pa.field("request", pa.string())  # Only a shard in which some row has settings of its own has this column.


def _as_table(examples: list[Example]) -> pa.Table:
    schema = _SCHEMA.append(_REQUEST) if any(example.request for example in examples) else _SCHEMA
    return pa.Table.from_pylist([vars(example) | {"length": len(example.tokens)} for example in examples], schema)


def save_shard(shard: Path, examples: list[Example]) -> None:
    table = _as_table(examples)
    with atomic(shard) as path, pa.ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table)


def as_dataset(examples: list[Example]) -> Any:
    import datasets

    return datasets.Dataset(_as_table(examples))


def example_lengths(dataset: Any) -> np.ndarray:
    return dataset.data.column("length").to_numpy()


def usable_examples(lengths: np.ndarray) -> np.ndarray:
    """Return the indices of the examples that are long enough to learn from. The first draft is the third token."""
    return np.flatnonzero(lengths >= 3)


def open_corpus(folder: Path) -> Any:
    """Open the shards as one `datasets.Dataset`. It maps a private copy of them, so they may change meanwhile."""
    import datasets

    manifest = read_json(folder / "manifest.json")
    if manifest.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {manifest.get('format_version')}. Upgrade drafthead.")
    shards, tables = [folder / f"{index:06}.arrow" for index in range(manifest["shards"])], []
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise UserError(f"{missing[0]} is missing. Run the command again, and it will be created again.")
    for shard, contents in zip(shards, map_copies(shards)):
        try:
            tables.append(pa.ipc.open_stream(pa.py_buffer(contents)).read_all())
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{shard} is damaged ({error}). Delete it, and it will be created again.") from error
    table = pa.concat_tables(tables, promote_options="default")
    return datasets.Dataset(table, fingerprint="corpus")  # without one, it would hash every token
