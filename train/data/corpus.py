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

from ...base.data.chat import encode
from ...base.data.conversations import Dialogue, read_dialogues
from ...base.data.dropped import Dropped, Unusable
from ...base.data.records import records_folder
from ...base.endpoint import server_root
from ...base.errors import UserError
from ...base.files import read_json, write_json
from ...base.models.source import ModelSource
from ..progress import Stage, stage
from ..recipe import Recipe
from ..state.resuming import DATA_KEY
from ..state.run_folder import TEXT_RULES, RunFolder
from . import first_rules
from .examples import Encoder, Example
from .generation import Writer
from .journal import Journal
from .recorded import RecordedRows, checked_header
from .replies import Note
from .row_digest import RowDigest
from .shards import FORMAT_VERSION, open_corpus, save_shard

logger = logging.getLogger(__name__)
SELF_PROMPTED_SAMPLES = 8192


class Corpus:
    def __init__(self, recipe: Recipe, source: ModelSource, max_length: int, generator: str) -> None:
        """`generator` names the family of code that defines the replies, and its dtype, since both affect them."""
        self.recipe, self.data, self._source, self._generator = recipe, recipe.data, source, generator
        if self.data.endpoint is not None:
            server_root(self.data.endpoint)  # refuses a secret in it, before the recipe is shown or stored
            self._generator = "endpoint"
        self.encoder = Encoder(source, max_length, self.data.chat_template_kwargs)
        self.dropped = Dropped()
        self._cache = Path(self.data.cache_dir or recipe.folder / "data").expanduser()
        if self.data.path is None and len(self.encoder.user_prefix) + 4 > max_length:
            raise UserError(f"the chat template alone fills data.max_length ({max_length}). Raise it.")
        folder = records_folder(self.data.path)
        self.generates = self.data.regenerate and folder is None  # whether the target has to write replies
        self._recorded: RecordedRows | None = self._take_records(folder) if folder else None
        stored_rows = None if folder else self._rows_of_first_rules_run()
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
            with stage("Checking data", self.data.num_samples, "row") as progress:
                for dialogue in dialogues:
                    rows.add(dialogue)
                    progress.update()
        return rows

    def _take_records(self, folder: Path) -> RecordedRows:
        """Those that the run has stored, if only the folder's contents have changed since; otherwise the newest."""
        header, count = checked_header(folder, self.data, self._source), self.data.num_samples
        with contextlib.suppress(UserError, LookupError, TypeError, ValueError):  # no run, or one on other text
            key = read_json(self.recipe.folder / "run.json")["settings"][DATA_KEY]
            if read_json(self._cache / key / "manifest.json")["records"] == header.id:
                self._recorded = stored = RecordedRows.of_stored_text(header, open_corpus(self._cache / key), count)
                if _key(self._identity(self._check_rows(stored.dialogues()), has_first_rules=False)) == key:
                    logger.info("Going on with the %d records that this run started with.", len(stored.records))
                    return stored
        vocab_size = self._source.text_config.vocab_size
        return RecordedRows.newest(folder, header, count, self.encoder.max_length, vocab_size, self.dropped)

    def agree(self, from_main: Callable[[Callable[[], Any]], Any]) -> None:
        """Take the first rank's records, since each rank has read the folder at another moment."""
        if self._recorded is not None and (agreed := from_main(lambda: self._recorded)) is not self._recorded:
            self._recorded, self._rows = agreed, self._check_rows(agreed.dialogues())
            self.size = self._size(self._rows)
            for cached in ("identity", "key", "shards"):
                vars(self).pop(cached, None)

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
        is_plain = self.generates and self._generator.startswith("engine") and rows.are_plain
        if not is_plain and not has_first_rules:
            identity["text_rules"] = TEXT_RULES
        if self._recorded is not None:
            identity["records"] = self._recorded.header.id
        if not self.generates:
            return identity
        settings = {"temperature", "max_new_tokens"}
        if data.path is None:
            settings |= {"self_prompt_tokens", "self_prompt_openers"}
        return {
            **identity,
            **data.model_dump(include=settings),
            "target": source.fingerprint or source.recorded_name,
            "target_config": hashlib.sha256(source.config_bytes).hexdigest(),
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
        if self._recorded is not None:
            return self._recorded.dialogues()
        if self._has_first_rules:
            return first_rules.dialogues(self.data, self.encoder)
        return itertools.islice(self._usable_dialogues(dropped), self.data.num_samples)

    def _usable_dialogues(self, dropped: Dropped) -> Iterator[Dialogue]:
        data = self.data
        if data.path is None:
            return
        check = self.encoder.check if data.regenerate else self.encoder.with_given_replies
        stream = data.num_samples is not None
        for where, dialogue in read_dialogues(data.path, dropped, data.column, data.split, data.subset, stream):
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
        if self._recorded is not None and save:  # a copy of the records is as private as they are
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        # Ranks that share one target must skip the same replies. They meet in `make_writer`, so they read before it.
        journals = {index: Journal(self.shards[index], writable=save) for index in indices}
        writer = make_writer() if self.generates else None
        rows, dropped_turns = self.dialogues(Dropped()), Dropped()
        with self._stage(indices, show_progress) as progress:
            for index in range(max(indices) + 1):
                dialogues = list(itertools.islice(rows, self.data.shard_size))
                if index not in journals:
                    continue
                shard, journal = self.shards[index], journals.pop(index)
                note = partial(dropped_turns.note, where=f"shard {index}")
                examples = self.examples(
                    self._samples(index), dialogues, writer and journal.around(writer), progress.update, note
                )
                if save:
                    if not shard.exists():  # a run that shares the cache may already be training on its own
                        save_shard(shard, examples)
                    journal.remove()
        if dropped_turns:
            logger.warning("Dropped while writing replies: %s", dropped_turns)
        for reason in dropped_turns.elements():
            self.dropped.note(reason, "while writing replies")

    def _samples(self, index: int) -> range:
        return range(self.size)[index * self.data.shard_size : (index + 1) * self.data.shard_size]

    def _stage(self, indices: list[int], show: bool) -> contextlib.AbstractContextManager[Stage]:
        total = sum(len(self._samples(index)) for index in indices)
        if self.data.path is None:
            label, total = "Writing prompts and replies", 2 * total
        else:
            label = "Writing replies" if self.generates else "Tokenizing"
        return stage(label, total, "text") if show else contextlib.nullcontext(Stage(label, total, "text"))

    def examples(
        self, samples: range, dialogues: list[Dialogue], writer: Writer | None, tick: Callable[[], Any], note: Note
    ) -> list[Example]:
        if writer is None or not self.generates:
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

    def write_manifest(self) -> None:
        write_json(
            self.folder / "manifest.json", self.identity | {"shards": len(self.shards), "dropped": dict(self.dropped)}
        )


def _key(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
