"""The training text. Its rows are checked before any model loads, and it is stored in shards that runs can share."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...base.data.conversations import Dialogue, read_dialogues
from ...base.data.records import records_folder
from ...base.data.row_requests import ALL_FIELDS
from ...base.data.rows import Dropped, Unusable
from ...base.endpoint import server_root
from ...base.errors import UserError
from ...base.files import read_json, write_json
from ...base.models.source import ModelSource
from ..progress import stage
from ..recipe import Recipe
from ..state.privacy import make_private_folder, restrict_contents
from ..state.resuming import StoredRun
from ..state.run_folder import TEXT_RULES, RunFolder
from .claims import RowClaims
from .examples import Encoder, Example
from .generation import Sample, SampleRunner, TextGenerator, replay
from .identity import identity_key, text_identity, text_rounding
from .job import GenerationJob, RowCursor
from .recorded import RecordedRows, checked_header
from .row_digest import RowDigest
from .samples import SampleMaker
from .shards import (
    MANIFEST,
    as_table,
    open_corpus,
    read_shards,
    save_shard,
    shard_path,
    shard_samples,
)
from .split import QuestionReader
from .stored_replies import JOURNAL, StoredReplies
from .text_folders import TARGET_SETTINGS, UNFINISHED_MANIFEST, WORK, TextVersion, compare_with_closest, versions_in

logger = logging.getLogger(__name__)
SELF_PROMPTED_SAMPLES = 8192
_RULES_WITHOUT_REQUESTS = 3
# These parts of the identity describe the target. Every release has computed them in the same way.
_TARGET_IDENTITY = ("tokenizer", "chat_template", "target", "target_config", "generator")


class Corpus:
    """The text that a recipe asks for. It is stored in a folder named by `key`, a hash of all that affects it.

    Text with another key is another version in the same cache, but it takes over every reply that is the same.
    """

    def __init__(self, recipe: Recipe, source: ModelSource, max_length: int, generator: str) -> None:
        """Read and check the rows. `generator` names the code and the dtype that define the target's replies."""
        self.recipe, self.data, self._source, self._generator = recipe, recipe.data, source, generator
        if self.data.endpoint is not None:
            server_root(self.data.endpoint)  # This refuses a URL with a secret before the recipe is shown or stored.
            self._generator = "endpoint"
        self.encoder = Encoder(source, max_length, self.data.chat_template_kwargs)
        if self.data.path is None and len(self.encoder.user_prefix) + 4 > max_length:
            if max_length < self.data.max_length:
                raise UserError(f"the chat template alone fills the target's context of {max_length} tokens.")
            raise UserError(f"the chat template alone fills data.max_length ({max_length}). Raise it.")
        self.dropped = Dropped()
        self._cache = Path(self.data.cache_dir or recipe.folder / "data").expanduser()
        self.caches = [self._cache]  # Replies are taken from the text in any of these.
        self._assumed_weights: str | None = None  # It stands for a fingerprint that cannot be computed.
        self._is_usable = bytearray()  # for each row that has been checked
        self._recorded: RecordedRows | None = None
        self._older_run: StoredRun | None = None  # It is set if this is the text of a run from an earlier release.
        records = records_folder(self.data.path)
        self.generates = self.data.regenerate and records is None  # whether the target has to generate the replies

        run = RunFolder(recipe.folder).stored_run()
        # A run that began before rows' own requests were read goes on without them, so that its text stays the same.
        self._rules = _RULES_WITHOUT_REQUESTS if run and run.text_rules <= _RULES_WITHOUT_REQUESTS else TEXT_RULES
        self.ignored_fields = [ALL_FIELDS] if self._rules == _RULES_WITHOUT_REQUESTS else self.data.ignore_fields
        if run and run.text_rules == 1 and self._continues(run) and (size := self._finished_size(run)):
            # The first release read rows in another way, so its text cannot be checked against them.
            self._rows, self.size = RowDigest(self.encoder), size
            self._keep_text_of(run)
            return
        if records:
            self._recorded = self._take_records(records, run)
        self._rows = self._check_rows(self.dialogues(self.dropped))
        self.size = self._size(self._rows)
        if not self.size:
            dropped = str(self.dropped) or "none, as it is empty"
            raise UserError(f"{self.data.path} has nothing to learn from. Rows dropped: {dropped}.")
        if run and self._has_older_rendering(run):
            self.size = self._finished_size(run) or self.size
            self._keep_text_of(run)

    def with_size(self, samples: int) -> Corpus:
        recipe = self.recipe.with_settings({"data.num_samples": samples})
        return Corpus(recipe, self._source, self.encoder.max_length, self._generator)

    def earlier_size(self, run: StoredRun) -> tuple[int, int] | None:
        """Return the samples and the examples in the run's text, if this text is that one followed by more rows."""
        earlier = TextVersion.read(self._cache / run.data_key)
        if earlier is None or not earlier.is_finished or (size := earlier.manifest["size"]) >= self.size:
            return None
        start = self.with_size(size)
        has_same_rows = all(earlier.manifest.get(name) == start._settings.get(name) for name in ("rows", "rendering"))
        if start.key != run.data_key and (not has_same_rows or earlier.differences(start._settings)):
            return None
        return size, sum(map(len, read_shards(earlier.folder)))

    @property
    def origin(self) -> str:
        """Say where the text comes from, without naming or quoting any of it."""
        if self.data.path is None:
            return "prompts and replies that the target generated"
        if self.generates:
            return "the user's prompts, with replies that the target generated"
        return "the user's prompts and replies"

    # Text from an earlier release

    def _has_older_rendering(self, run: StoredRun) -> bool:
        """Return whether the run's key differs from ours only because an earlier release made its text."""
        if run.text_rules == TEXT_RULES:
            return False
        identity = self._identity(self._rows)
        if run.text_rules >= 2 and (self.data.path is None or identity_key(identity) == run.data_key):
            return False
        older_identity = {name: value for name, value in identity.items() if name != "rendering"}
        return identity_key(older_identity) == run.data_key or self._continues(run)

    def _continues(self, run: StoredRun) -> bool:
        """Return whether the run has stored some text, and neither its settings nor its target have changed since."""
        folder = self._cache / run.data_key
        if not any(folder.glob("*")) or not run.asks_for_same_text(self.recipe):
            return False
        manifest, identity = _read_manifest(folder), self._identity(RowDigest(self.encoder))
        return all(
            manifest[name] == identity[name] for name in _TARGET_IDENTITY if name in manifest and name in identity
        )

    def _finished_size(self, run: StoredRun) -> int | None:
        """Return the number of samples in the run's stored text, or None if some of its shards are missing."""
        folder = self._cache / run.data_key
        manifest = _read_manifest(folder)
        return manifest["size"] if manifest.get("shards") == len(list(folder.glob("*.arrow"))) else None

    def _keep_text_of(self, run: StoredRun) -> None:
        self._older_run = run
        if self.data.path is not None:
            logger.info(
                "Continuing with the text that an earlier release stored in %s. It is not compared with %s again.",
                self.folder, self.data.path,
            )  # fmt: skip

    @property
    def text_rules(self) -> int:
        return self._older_run.text_rules if self._older_run else self._rules

    # The rows

    def _check_rows(self, dialogues: Iterator[Dialogue]) -> RowDigest:
        rows = RowDigest(self.encoder, self.generates)
        if self.data.path is not None:
            with stage("Checking data", self.data.num_samples, "row") as progress:
                for dialogue in dialogues:
                    if dialogue.recorded_in:  # Other rows were checked as they were read.
                        self.encoder.check_request(dialogue)
                    rows.add(dialogue)
                    progress.update()
        return rows

    def _take_records(self, folder: Path, run: StoredRun | None) -> RecordedRows:
        """Return the newest records, or those that the run has stored if only the folder's contents have changed.

        If the run now asks for more samples, the newest of the other records follow its own.
        """
        header, count, kept = checked_header(folder, self.data, self._source), self.data.num_samples, None
        with contextlib.suppress(UserError, LookupError, TypeError, ValueError):  # The run may have other text.
            if run and _read_manifest(self._cache / run.data_key).get("records") == header.id:
                self._recorded = RecordedRows.of_stored_text(header, open_corpus(self._cache / run.data_key), count)
                stored_rows = self._check_rows(self._recorded.dialogues(self.ignored_fields))
                kept = self._recorded if identity_key(self._identity(stored_rows)) == run.data_key else None
        if run and kept and (count or 0) <= (run.settings["data.num_samples"] or len(kept.records)):
            logger.info("Continuing with the %d records that this run started with.", len(kept.records))
            return kept
        vocab_size = self._source.text_config.vocab_size
        newest = RecordedRows.newest(folder, header, count, self.encoder.max_length, vocab_size, self.dropped)
        return kept.followed_by(newest, count) if kept and count else newest

    def agree(self, from_main: Callable[[Callable[[], Any]], Any]) -> None:
        """Take the first rank's records, because each rank has read the server's folder at a different moment."""
        if self._recorded is not None and (agreed := from_main(lambda: self._recorded)) is not self._recorded:
            self._recorded, self._rows = agreed, self._check_rows(agreed.dialogues(self.ignored_fields))
            self.size = self._size(self._rows)
            vars(self).pop("key", None)

    def _size(self, rows: RowDigest) -> int:
        return rows.count if self.data.path is not None else self.data.num_samples or SELF_PROMPTED_SAMPLES

    def dialogues(self, dropped: Dropped) -> Iterator[Dialogue]:
        """Yield the user's usable rows, up to data.num_samples, and count the others in `dropped`."""
        if self._recorded is not None:
            return self._recorded.dialogues(self.ignored_fields)
        return itertools.islice(self._usable_dialogues(dropped), self.data.num_samples)

    def _usable_dialogues(self, dropped: Dropped) -> Iterator[Dialogue]:
        data = self.data
        if data.path is None:
            return
        check = self.encoder.check if data.regenerate else self.encoder.with_given_replies
        stream = data.num_samples is not None
        rows = read_dialogues(data.path, dropped, data.column, data.split, data.subset, stream, self.ignored_fields)
        for number, (where, dialogue) in enumerate(rows):
            if is_new := number == len(self._is_usable):
                self.encoder.check_request(dialogue)
                self._is_usable.append(False)
            request = dialogue.request
            if not data.regenerate and request and request.choice:  # The data has only the first of the n replies.
                continue
            if not data.regenerate and not (request and request.continued):  # Every reply in the row is learned.
                dialogue = replace(dialogue, context=0)
            if is_new:  # Checking is slow, and each job passes over the rows of all the others.
                try:
                    check(dialogue, partial(dropped.note, where=where))
                    self._is_usable[number] = True
                except Unusable as reason:
                    dropped.note(reason, where)
            if self._is_usable[number]:
                yield dialogue

    # Where the text is stored

    @cached_property
    def key(self) -> str:
        """Return the name of the text's folder. It covers the target's weights, so asking for it downloads them."""
        if self._older_run:
            return self._older_run.data_key
        earlier_key = identity_key(self._settings)
        if not self.generates or self._rules <= _RULES_WITHOUT_REQUESTS:
            return earlier_key
        # Unlike that of earlier releases, the key is the same on any machine and with any server.
        key = identity_key(
            {name: value for name, value in self._settings.items() if name not in ("generator", "text_rules")}
        )
        return earlier_key if (self._cache / earlier_key).exists() and not (self._cache / key).exists() else key

    @property
    def _settings(self) -> dict[str, Any]:
        return self._identity(self._rows)

    def _identity(self, rows: RowDigest) -> dict[str, Any]:
        generator = self._generator if self.generates else None
        identity = text_identity(self.recipe, self._source, rows, self._size(rows), self.encoder.max_length, generator)
        if self._recorded is not None:
            identity["records"] = self._recorded.header.id
        return identity | {"target": self._assumed_weights} if self._assumed_weights and self.generates else identity

    @property
    def folder(self) -> Path:
        return self._cache / self.key

    def shard(self, index: int) -> Path:
        return shard_path(self.folder, index)

    @property
    def shard_count(self) -> int:
        return math.ceil(self.size / self.data.shard_size)

    def missing(self) -> list[int]:
        return [index for index in range(self.shard_count) if not self.shard(index).exists()]

    def protect_folder(self) -> None:
        """Close the user's text to others, also in a data.cache_dir outside the run's folder."""
        if self.data.path is not None:
            make_private_folder(self.folder)
            restrict_contents(self.folder)

    def write_manifest(self) -> None:
        """Mark the text as finished, and remove what its jobs needed until then."""
        if _read_manifest(self.folder).get("shards") != self.shard_count:  # The first one says how the text was made.
            write_json(self.folder / MANIFEST, self._manifest())
        shutil.rmtree(self.folder / WORK, ignore_errors=True)
        for journal in (*self.folder.glob(f"*{JOURNAL}"), *self.recipe.folder.glob(f"timing*{JOURNAL}")):
            journal.unlink(missing_ok=True)
        self.protect_folder()

    def _manifest(self) -> dict[str, Any]:
        counts = {"shards": self.shard_count, "dropped": dict(self.dropped)}
        return self._settings | counts | {"target_name": self._source.recorded_name}

    def open(self) -> Any:
        return open_corpus(self.folder)

    # Replies that are already stored

    @property
    def timing_journal(self) -> Path:
        """Return the file for the replies that are generated to time the target. A run may yet change its target."""
        settings = self._settings
        return (
            self.recipe.folder
            / f"timing-{identity_key({name: settings.get(name) for name in TARGET_SETTINGS})}{JOURNAL}"
        )

    def go_by_target_name(self) -> bool:
        """Take stored text whose target has this name for this target's, and return whether there is any."""
        named = (each.manifest for each in versions_in(self.caches) if "target" in each.manifest)
        own_rounding = self._source.rounding or text_rounding(self.recipe, self._source)
        for manifest in named:
            rounding = manifest["target"].partition("+")[2] or None
            if (manifest.get("target_name"), rounding) == (self._source.recorded_name, own_rounding):
                self._assumed_weights = manifest["target"]
        return self._assumed_weights is not None

    def _other_versions(self) -> list[TextVersion]:
        """Return the other generated text in the caches."""
        versions = versions_in(self.caches)
        return [each for each in versions if "target" in each.manifest and each.folder != self.folder]

    def _stored_replies(self) -> contextlib.closing[StoredReplies]:
        versions = [version for version in self._other_versions() if version.has_replies_of(self._settings)]
        return contextlib.closing(StoredReplies(versions, self.folder, self.timing_journal))

    def stored_samples(self, among_first: int | None = None) -> int:
        """Count the samples for which nothing is left to generate. Without stored text, this needs no weights."""
        if not any(any(cache.glob("*")) for cache in self.caches):
            return 0
        missing, size = self.missing(), min(self.size, among_first or self.size)
        unsaved = [shard_samples(index, size, self.data.shard_size) for index in missing]
        count = size - sum(map(len, unsaved))
        if not self.generates or not missing:
            return count
        with self._stored_replies() as stored:
            rows = RowCursor(lambda: self.dialogues(Dropped()))
            for numbers in filter(None, () if stored.is_empty else unsaved):
                samples = self._sample_maker(stored).samples(numbers, rows.take(numbers))
                count += sum(replay(sample, stored.find) is not None for sample in samples)
        return count

    def notes_on_stored_text(self) -> list[str]:
        """If replies are to be generated although the cache has some, say how the closest text there differs."""
        if not self.generates or not (versions := self._other_versions()) or not self.missing():
            return []
        seed_matters = self.data.path is None or self.data.temperature > 0 or self._rows.has_requests
        return [compare_with_closest(versions, self._settings, seed_matters)]

    # Making the text

    def write(self, indices: list[int], start_generator: Callable[[], TextGenerator], ranks: int = 1) -> None:
        """Create these shards, each whole or not at all. Other jobs and `ranks` ranks share in generating them."""
        if not indices:
            return
        self.protect_folder()
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another job has just finished the text.
            write_json(self.folder / UNFINISHED_MANIFEST, self._manifest())
        shards = {index: shard_samples(index, self.size, self.data.shard_size) for index in indices}
        total = self.texts_per_sample * sum(map(len, shards.values()))
        rows, reader = RowCursor(lambda: self.dialogues(Dropped())), QuestionReader(self.encoder)

        def table_of(by_sample: Mapping[int, list[Example]]) -> pa.Table:
            return reader.with_hashes(as_table(by_sample))

        with stage(self._stage_label, total, "text", phase="text") as progress:
            if not self.generates:
                for index, numbers in shards.items():
                    examples = map(self.encoder.with_given_replies, rows.take(numbers))
                    save_shard(self.shard(index), table_of(dict(zip(numbers, examples))))
                    progress.update(len(numbers))
                return
            dropped_turns = Dropped()
            claims = RowClaims(self.folder, self.size, self.data.shard_size, save_shard)
            with claims, self._stored_replies() as stored:

                def samples_of(numbers: range) -> list[Sample[list[Example]]]:
                    note = partial(dropped_turns.note, where=f"samples {numbers[0]} to {numbers[-1]}")
                    return self._sample_maker(stored).samples(numbers, rows.take(numbers), note)

                runner = SampleRunner(start_generator, self.encoder.own_request, progress.update, stored.find)
                batch_size = min(self.data.max_num_seqs, math.ceil(self.size / ranks))
                GenerationJob(claims, runner, stored, batch_size, samples_of, table_of, progress).run(shards)
        if dropped_turns:
            logger.warning("Dropped while generating replies: %s", dropped_turns)
        for reason in dropped_turns.elements():
            self.dropped.note(reason, "while generating replies")

    @property
    def texts_per_sample(self) -> int:
        """Without data, the target generates a prompt as well as a reply."""
        return 2 if self.data.path is None else 1

    @property
    def _stage_label(self) -> str:
        if not self.generates:
            return "Tokenizing"
        return "Generating prompts and replies" if self.data.path is None else "Generating replies"

    def examples(
        self,
        numbers: range,
        dialogues: list[Dialogue],
        generator: TextGenerator | None,
        tick: Callable[[], Any] = lambda: None,
    ) -> list[Example]:
        """Make these samples' examples without storing them."""
        return SampleMaker(self.recipe, self.encoder).examples(numbers, dialogues, generator, tick)

    def _sample_maker(self, stored: StoredReplies) -> SampleMaker:
        return SampleMaker(self.recipe, self.encoder, partial(stored.self_prompt, self._settings))


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest of stored text, which is empty while the text is unfinished."""
    path = folder / MANIFEST
    return read_json(path) if path.exists() else {}
