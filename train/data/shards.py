"""The stored text: Arrow shards of examples, and a manifest that is written once all the shards exist."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...base.errors import UserError
from ...base.files import atomic, read_json
from .examples import Example

FORMAT_VERSION = 1
_SCHEMA = pa.schema({"tokens": pa.list_(pa.int32()), "marks": pa.list_(pa.int8()), "length": pa.int32()})


def _as_table(examples: list[Example]) -> pa.Table:
    return pa.Table.from_pylist([vars(example) | {"length": len(example.tokens)} for example in examples], _SCHEMA)


def save_shard(shard: Path, examples: list[Example]) -> None:
    with atomic(shard) as path, pa.ipc.new_stream(str(path), _SCHEMA) as stream:
        stream.write_table(_as_table(examples))


def as_dataset(examples: list[Example]) -> Any:
    import datasets

    return datasets.Dataset(_as_table(examples))


def example_lengths(dataset: Any) -> np.ndarray:
    return dataset.data.column("length").to_numpy()


def usable_examples(lengths: np.ndarray) -> np.ndarray:
    """Return the indices of the examples that are long enough to learn from. The first draft is the third token."""
    return np.flatnonzero(lengths >= 3)


def open_corpus(folder: Path) -> Any:
    """Open the shards as one memory-mapped `datasets.Dataset`."""
    import datasets

    manifest = read_json(folder / "manifest.json")
    if manifest.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {manifest.get('format_version')}. Upgrade drafthead.")
    parts = []
    for index in range(manifest["shards"]):
        shard = folder / f"{index:06}.arrow"
        try:
            parts.append(datasets.Dataset.from_file(str(shard)))
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{shard} is damaged ({error}). Delete it, and it will be created again.") from error
    return datasets.concatenate_datasets(parts)
