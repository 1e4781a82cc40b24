"""The training text: checked before any model loads, then written as Arrow shards that later runs can reuse."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import logging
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
from ..run_folder import TEXT_RULES, RunFolder
from . import first_rules
from .examples import Encoder, Example
from .generation import Writer
from .journal import Journal
from .replies import Note
from .row_digest import RowDigest

logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
SELF_PROMPTED_SAMPLES = 8192
_SCHEMA = pa.schema({"tokens": pa.list_(pa.int32()), "marks": pa.list_(pa.int8()), "length": pa.int32()})


class Corpus:
    def __init__(self, recipe: Recipe, source: ModelSource, max_length: int, generator: str) -> None:
        """`generator` names the family of code that defines the replies, and its dtype, since both affect them."""
        self.recipe, self.data, self._source, self._generator = recipe, recipe.data, source, generator
        self.encoder = Encoder(source, max_length, self.data.chat_template_kwargs)
        self.dropped = Dropped()
        self._cache = Path(self.data.cache_dir or recipe.folder / "data").expanduser()
        if self.data.path is None and len(self.encoder.user_prefix) + 4 > max_length:
            raise UserError(f"the chat template alone fills data.max_length ({max_length}). Raise it.")
        stored_rows = self._rows_of_first_rules_run()
        self._has_first_rules = stored_rows is not None
        self._rows = stored_rows or self._check_rows(self.dialogues(self.dropped))
        self.size = self._size(self._rows)
        if not self.size:
            raise UserError(
                f"{self.data.path} has nothing to learn from. Rows dropped: "
                f"{str(self.dropped) or 'none, as it is empty'}."
            )

    def _check_rows(self, dialogues: Iterator[Dialogue], as_stored: bool = False) -> RowDigest:
        rows = RowDigest(self.encoder, as_stored)
        if self.data.path is not None:
            for dialogue in tqdm(dialogues, "Checking data", self.data.num_samples, unit="row", delay=1):
                rows.add(dialogue)
        return rows

    def _size(self, rows: RowDigest) -> int:
        return rows.count if self.data.path is not None else self.data.num_samples or SELF_PROMPTED_SAMPLES

    def _rows_of_first_rules_run(self) -> RowDigest | None:
        """The rows as the first rules read them, if the run has work to lose and nothing else has changed."""
        run = RunFolder(self.recipe.folder)
        key = run.first_rules_key(self.recipe)
        if key is None or not (run.has_weights() or any((self._cache / key).glob("*.arrow"))):
            return None
        try:
            rows = self._check_rows(first_rules.dialogues(self.data, self.encoder), as_stored=True)
        except UserError:  # these were not the run's data
            return None
        return rows if _key(self._identity(rows, has_first_rules=True)) == key else None

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that affects the text. It covers the target's weights, so asking for it downloads them."""
        return self._identity(self._rows, self._has_first_rules)

    def _identity(self, rows: RowDigest, has_first_rules: bool) -> dict[str, Any]:
        source, data = self._source, self.data
        identity = {
            "format_version": FORMAT_VERSION,
            "rows": rows.hexdigest(),
            "size": self._size(rows),
            "tokenizer": source.tokenizer_fingerprint,
            "chat_template": hashlib.sha256(str(source.tokenizer.chat_template).encode()).hexdigest(),
            "eos": sorted(first_rules.eos_token_ids(source) if has_first_rules else source.eos_token_ids),
            "max_length": self.encoder.max_length,
            "shard_size": data.shard_size,
        }
        if data.chat_template_kwargs:
            identity["chat_template_kwargs"] = data.chat_template_kwargs
        # The engine's replies to plain prompts are the same under all rules, so those in a cache stay of use.
        is_plain = data.regenerate and self._generator.startswith("engine") and rows.are_plain
        if not is_plain and not has_first_rules:
            identity["text_rules"] = TEXT_RULES
        if not data.regenerate:
            return identity
        settings = {"temperature", "max_new_tokens"}
        if data.path is None:
            settings |= {"self_prompt_tokens", "self_prompt_openers"}
        return {
            **identity,
            **data.model_dump(include=settings),
            "target": source.fingerprint or source.recorded_name,
            "target_config": hashlib.sha256(((source.base or source).folder / "config.json").read_bytes()).hexdigest(),
            "generator": self._generator,
            "seed": self.recipe.seed,
        }

    @cached_property
    def key(self) -> str:
        return _key(self.identity)

    @property
    def folder(self) -> Path:
        return self._cache / self.key

    @cached_property
    def shards(self) -> list[Path]:
        return [self.folder / f"{index:06}.arrow" for index in range(-(-self.size // self.data.shard_size))]

    def dialogues(self, dropped: Dropped) -> Iterator[Dialogue]:
        """The user's usable rows, up to data.num_samples."""
        if self._has_first_rules:
            return first_rules.dialogues(self.data, self.encoder)
        return itertools.islice(self._usable_dialogues(dropped), self.data.num_samples)

    def _usable_dialogues(self, dropped: Dropped) -> Iterator[Dialogue]:
        data = self.data
        if data.path is None:
            return
        check = self.encoder.check if data.regenerate else self.encoder.with_given_replies
        options = {"split": data.split, "subset": data.subset, "stream": data.num_samples is not None}
        for where, dialogue in read_dialogues(data.path, dropped, data.column, **options):
            try:
                check(dialogue, partial(dropped.note, where=where))
            except Unusable as reason:
                dropped.note(reason, where)
            else:
                yield dialogue

    def missing(self) -> list[int]:
        return [index for index, shard in enumerate(self.shards) if not shard.exists()]

    def write(
        self, indices: list[int], make_writer: Callable[[], Writer], show_progress: bool = True, save: bool = True
    ) -> None:
        """Make these shards. Each appears whole or not at all; until then, its journal keeps the finished replies."""
        if not indices:
            return
        # Ranks that share one target must skip the same replies. They meet in `make_writer`, so they read before it.
        journals = {index: Journal(self.shards[index], writable=save) for index in indices}
        writer = make_writer() if self.data.regenerate else None
        rows, dropped_turns = self.dialogues(Dropped()), Dropped()
        with self._progress_bar(indices, show_progress) as bar:
            for index in range(max(indices) + 1):
                dialogues = list(itertools.islice(rows, self.data.shard_size))
                if index not in journals:
                    continue
                shard, journal = self.shards[index], journals.pop(index)
                note = partial(dropped_turns.note, where=f"shard {index}")
                examples = self.examples(
                    self._samples(index), dialogues, writer and journal.around(writer), bar.update, note
                )
                if save:
                    if not shard.exists():  # a run that shares the cache may already be training on its own
                        self._save(shard, examples)
                    journal.remove()
        if dropped_turns:
            logger.warning("Dropped while writing replies: %s", dropped_turns)
        for reason in dropped_turns.elements():
            self.dropped.note(reason, "while writing replies")

    def _samples(self, index: int) -> range:
        return range(self.size)[index * self.data.shard_size : (index + 1) * self.data.shard_size]

    def _progress_bar(self, indices: list[int], show: bool) -> tqdm:
        total = sum(len(self._samples(index)) for index in indices)
        if self.data.path is None:
            label, total = "Writing prompts and replies", 2 * total
        else:
            label = "Writing replies" if self.data.regenerate else "Tokenizing"
        return tqdm(desc=label, total=total, unit="text", disable=not show, smoothing=0)

    def examples(
        self, samples: range, dialogues: list[Dialogue], writer: Writer | None, tick: Callable[[], Any], note: Note
    ) -> list[Example]:
        if writer is None:
            examples = []
            for dialogue in dialogues:
                with contextlib.suppress(Unusable):  # only the first rules let such a row come this far
                    examples += self.encoder.with_given_replies(dialogue)
                tick()
            return examples
        seeds = [self.recipe.seed << 32 | sample for sample in samples]
        if self.data.path is None:
            dialogues = self._self_prompts(samples, seeds, writer, tick)
        generate = partial(writer, temperature=self.data.temperature, tick=tick)
        return self.encoder.with_new_replies(dialogues, seeds, self.data.max_new_tokens, generate, note)

    def _self_prompts(
        self, samples: range, seeds: list[int], writer: Writer, tick: Callable[[], Any]
    ) -> list[Dialogue]:
        """The target writes the user's turn, going on from one of data.self_prompt_openers."""
        tokenizer, prefix = self.encoder.tokenizer, self.encoder.user_prefix
        limit = min(self.data.self_prompt_tokens, (self.encoder.max_length - len(prefix)) // 3)
        choices = [encode(tokenizer, text, add_special_tokens=False)[:limit] for text in self.data.self_prompt_openers]
        openers = [choices[sample % len(choices)] for sample in samples]
        rests = writer([prefix + opener for opener in openers], seeds, [limit] * len(seeds), temperature=1.0, tick=tick)
        texts = [tokenizer.decode(opener + rest, skip_special_tokens=True) for opener, rest in zip(openers, rests)]
        return [Dialogue([{"role": "user", "content": text.strip()}, None]) for text in texts]

    def _save(self, shard: Path, examples: list[Example]) -> None:
        rows = [vars(example) | {"length": len(example.tokens)} for example in examples]
        with atomic(shard) as path, pa.ipc.new_stream(str(path), _SCHEMA) as stream:
            stream.write_table(pa.Table.from_pylist(rows, _SCHEMA))

    def write_manifest(self) -> None:
        write_json(
            self.folder / "manifest.json", self.identity | {"shards": len(self.shards), "dropped": dict(self.dropped)}
        )


def _key(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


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
