"""The training text: checked before any model loads, then written as Arrow shards that later runs can reuse."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from ...base.chat import encode
from ...base.conversations import Dialogue, Dropped, Unusable, read_dialogues
from ...base.errors import UserError
from ...base.files import atomic, read_json, write_json
from ...base.source import ModelSource
from ..recipe import Recipe
from .examples import Encoder, Example
from .generation import Writer

FORMAT_VERSION = 1
SELF_PROMPTED_SAMPLES = 8192
_SCHEMA = pa.schema({"tokens": pa.list_(pa.int32()), "marks": pa.list_(pa.int8()), "length": pa.int32()})


class Corpus:
    def __init__(self, recipe: Recipe, source: ModelSource, max_length: int, generator: str) -> None:
        """`generator` names what will write the replies and how, since that affects them."""
        self.recipe, self.data, self.encoder = recipe, recipe.data, Encoder(source, max_length)
        self.dropped = Dropped()
        digest, self.size = hashlib.sha256(), self.data.num_samples or SELF_PROMPTED_SAMPLES
        if self.data.path is None and len(self.encoder.user_prefix) + 4 > max_length:
            raise UserError(f"the chat template alone fills data.max_length ({max_length}). Raise it.")
        if self.data.path is not None:
            self.size = 0
            for dialogue in tqdm(
                self.dialogues(self.dropped), "Checking data", self.data.num_samples, unit="row", delay=1
            ):
                digest.update(json.dumps(vars(dialogue), default=str).encode())
                self.size += 1
            if not self.size:
                raise UserError(
                    f"{self.data.path} has nothing to learn from. Rows dropped: "
                    f"{str(self.dropped) or 'none, as it is empty'}."
                )
        self._source, self._generator, self._rows = source, generator, digest.hexdigest()

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that affects the text. It covers the target's weights, so asking for it downloads them."""
        source = self._source
        identity = {
            "format_version": FORMAT_VERSION,
            "rows": self._rows,
            "size": self.size,
            "tokenizer": source.tokenizer_fingerprint,
            "chat_template": hashlib.sha256(str(source.tokenizer.chat_template).encode()).hexdigest(),
            "eos": sorted(source.eos_token_ids),
            "max_length": self.encoder.max_length,
            "shard_size": self.data.shard_size,
        }
        if not self.data.regenerate:
            return identity
        settings = {"temperature", "max_new_tokens"}
        if self.data.path is None:
            settings |= {"self_prompt_tokens", "self_prompt_openers"}
        return {
            **identity,
            **self.data.model_dump(include=settings),
            "target": source.fingerprint or source.recorded_name,
            "target_config": hashlib.sha256(((source.base or source).folder / "config.json").read_bytes()).hexdigest(),
            "generator": self._generator,
            "seed": self.recipe.seed,
        }

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def folder(self) -> Path:
        return Path(self.data.cache_dir or self.recipe.folder / "data").expanduser() / self.key

    @cached_property
    def shards(self) -> list[Path]:
        return [self.folder / f"{index:06}.arrow" for index in range(-(-self.size // self.data.shard_size))]

    def dialogues(self, dropped: Dropped) -> Iterator[Dialogue]:
        """The user's usable rows, up to data.num_samples."""
        data, count = self.data, 0
        assert data.path is not None
        for where, dialogue in read_dialogues(data.path, dropped, data.column, split=data.split, subset=data.subset):
            try:
                (self.encoder.check if data.regenerate else self.encoder.with_given_replies)(dialogue)
            except Unusable as reason:
                dropped.note(reason, where)
                continue
            yield dialogue
            if (count := count + 1) == data.num_samples:
                return

    def missing(self) -> list[int]:
        return [index for index, shard in enumerate(self.shards) if not shard.exists()]

    def write(
        self, indices: list[int], make_writer: Callable[[], Writer], show_progress: bool = True, save: bool = True
    ) -> None:
        """Make these shards. Each appears whole or not at all, so an interrupted run goes on with the rest."""
        if not indices:
            return
        writer, size = make_writer() if self.data.regenerate else None, self.data.shard_size
        rows = self.dialogues(Dropped()) if self.data.path is not None else iter(())
        spans = {index: range(index * size, min((index + 1) * size, self.size)) for index in indices}
        total = sum(map(len, spans.values())) * (1 + (self.data.path is None))
        label = (
            "Tokenizing" if writer is None else "Writing replies" if self.data.path else "Writing prompts and replies"
        )
        with tqdm(desc=label, total=total, unit="text", disable=not show_progress, smoothing=0) as bar:
            for index in range(max(indices) + 1):
                dialogues = list(itertools.islice(rows, size))
                if index in spans:
                    examples = self.examples(spans[index], dialogues, writer, bar.update)
                    if save:
                        self._save(self.shards[index], examples)

    def examples(
        self, samples: range, dialogues: list[Dialogue], writer: Writer | None, tick: Callable[[], Any]
    ) -> list[Example]:
        encoder, data = self.encoder, self.data
        if writer is None:
            examples = []
            for dialogue in dialogues:
                examples += encoder.with_given_replies(dialogue)
                tick()
            return examples
        seeds = [self.recipe.seed << 32 | sample for sample in samples]
        if data.path is None:
            limit = min(data.self_prompt_tokens, (encoder.max_length - len(encoder.user_prefix)) // 3)
            choices = [
                encode(encoder.tokenizer, opener, add_special_tokens=False)[:limit]
                for opener in data.self_prompt_openers
            ]
            openers = [choices[sample % len(choices)] for sample in samples]
            rests = writer(
                [encoder.user_prefix + opener for opener in openers],
                seeds,
                [limit] * len(seeds),
                temperature=1.0,
                tick=tick,
            )
            texts = [
                encoder.tokenizer.decode(opener + rest, skip_special_tokens=True).strip()
                for opener, rest in zip(openers, rests)
            ]
            dialogues = [Dialogue([{"role": "user", "content": text}, None]) for text in texts]
        return encoder.with_new_replies(
            dialogues, seeds, data.max_new_tokens, partial(writer, temperature=data.temperature, tick=tick)
        )

    def _save(self, shard: Path, examples: list[Example]) -> None:
        rows = [vars(example) | {"length": len(example.tokens)} for example in examples]
        with atomic(shard) as path, pa.ipc.new_stream(str(path), _SCHEMA) as stream:
            stream.write_table(pa.Table.from_pylist(rows, _SCHEMA))

    def write_manifest(self) -> None:
        write_json(
            self.folder / "manifest.json", self.identity | {"shards": len(self.shards), "dropped": dict(self.dropped)}
        )


def open_corpus(folder: Path) -> Any:
    """The shards as one memory-mapped `datasets.Dataset`."""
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
            raise UserError(f"{shard} is damaged ({error}). Delete it, and it will be written again.") from error
    return datasets.concatenate_datasets(parts)
