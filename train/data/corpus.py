"""The training text. Its rows are checked before any model loads, and it is stored in shards that runs can share."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ...base.data.chat import encode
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
from .examples import Encoder, Example
from .generation import Journal, OwnRequests, TextGenerator
from .recorded import RecordedRows, checked_header
from .replies import Note
from .row_digest import RowDigest
from .shards import FORMAT_VERSION, open_corpus, save_shard

logger = logging.getLogger(__name__)
SELF_PROMPTED_SAMPLES = 8192
_RULES_WITHOUT_REQUESTS = 3
# These parts of the identity describe the target. Every release has computed them in the same way.
_TARGET_IDENTITY = ("tokenizer", "chat_template", "target", "target_config", "generator")


class Corpus:
    """The text that a recipe asks for. It is stored in a folder named by `key`, a hash of all that affects it."""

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

    # Text from an earlier release

    def _has_older_rendering(self, run: StoredRun) -> bool:
        """Return whether the run's key differs from ours only because an earlier release made its text."""
        if run.text_rules == TEXT_RULES:
            return False
        identity = self._identity(self._rows)
        if run.text_rules >= 2 and (self.data.path is None or _key(identity) == run.data_key):
            return False
        older_identity = {name: value for name, value in identity.items() if name != "rendering"}
        return _key(older_identity) == run.data_key or self._continues(run)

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
        """Return the newest records, or those that the run has stored if only the folder's contents have changed."""
        header, count = checked_header(folder, self.data, self._source), self.data.num_samples
        with contextlib.suppress(UserError, LookupError, TypeError, ValueError):  # The run may have other text.
            if run and _read_manifest(self._cache / run.data_key).get("records") == header.id:
                self._recorded = RecordedRows.of_stored_text(header, open_corpus(self._cache / run.data_key), count)
                stored_rows = self._check_rows(self._recorded.dialogues(self.ignored_fields))
                if _key(self._identity(stored_rows)) == run.data_key:
                    logger.info(
                        "Continuing with the %d records that this run started with.", len(self._recorded.records)
                    )
                    return self._recorded
        vocab_size = self._source.text_config.vocab_size
        return RecordedRows.newest(folder, header, count, self.encoder.max_length, vocab_size, self.dropped)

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
        for where, dialogue in rows:
            self.encoder.check_request(dialogue)
            request = dialogue.request
            if not data.regenerate and request and request.choice:  # The data has only the first of the n replies.
                continue
            if not data.regenerate and not (request and request.continued):  # Every reply in the row is learned.
                dialogue = replace(dialogue, context=0)
            try:
                check(dialogue, partial(dropped.note, where=where))
            except Unusable as reason:
                dropped.note(reason, where)
            else:
                yield dialogue

    # Where the text is stored

    @cached_property
    def key(self) -> str:
        """Return the name of the text's folder. It covers the target's weights, so asking for it downloads them."""
        return self._older_run.data_key if self._older_run else _key(self._identity(self._rows))

    def _identity(self, rows: RowDigest) -> dict[str, Any]:
        """Return everything that affects the text. Any change here makes users generate their cached text again."""
        source, data = self._source, self.data
        identity = {
            "format_version": FORMAT_VERSION,
            "rows": rows.hexdigest(),
            "size": self._size(rows),
            "tokenizer": source.tokenizer_fingerprint,
            "chat_template": hashlib.sha256(str(source.tokenizer.chat_template).encode()).hexdigest(),
            "eos": sorted(source.eos_token_ids),
            "max_length": self.encoder.max_length,
            "shard_size": data.shard_size,
        }
        if data.chat_template_kwargs:
            identity["chat_template_kwargs"] = data.chat_template_kwargs
        # These two keep a new run from reusing text that earlier rules produced differently. The engine's replies to
        # plain prompts are the same under all rules, so they get neither.
        if not (self.generates and self._generator.startswith("engine") and rows.are_plain):
            identity["text_rules"] = 2
        if rows.rendering:
            identity["rendering"] = rows.rendering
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

    @property
    def folder(self) -> Path:
        return self._cache / self.key

    def shard(self, index: int) -> Path:
        return self.folder / f"{index:06}.arrow"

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
        # An earlier release's manifest is kept, because it says how the text was made.
        if not (self._older_run and self._finished_size(self._older_run)):
            counts = {"shards": self.shard_count, "dropped": dict(self.dropped)}
            write_json(self.folder / "manifest.json", self._identity(self._rows) | counts)
        self.protect_folder()

    # Making the text

    def write(self, indices: list[int], start_generator: Callable[[], TextGenerator], save: bool = True) -> None:
        """Create these shards. Each appears whole or not at all, and until then its journal keeps its replies."""
        if not indices:
            return
        if save:
            self.protect_folder()
        # Ranks that share one target must skip the same replies. They wait for each other in `start_generator`, so
        # they all read the journals before any rank adds to them.
        journals = {index: Journal(self.shard(index), writable=save) for index in indices}
        generator = start_generator() if self.generates else None
        rows, dropped_turns = self.dialogues(Dropped()), Dropped()
        total = self.texts_per_sample * sum(len(self._samples(index)) for index in indices)
        with stage(self._stage_label, total, "text", phase="text") as progress:
            for index in range(max(indices) + 1):
                dialogues = list(itertools.islice(rows, self.data.shard_size))
                if index not in journals:
                    continue
                shard, journal = self.shard(index), journals.pop(index)
                note = partial(dropped_turns.note, where=f"shard {index}")
                journaled = generator and journal.around(generator)
                examples = self.examples(self._samples(index), dialogues, journaled, progress.update, note)
                if save:
                    if not shard.exists():  # A run that shares the cache may have saved it, and be training on it.
                        save_shard(shard, examples)
                    journal.remove()
                progress.has_reached(1 - self.texts_per_sample * sum(map(len, map(self._samples, journals))) / total)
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

    def _samples(self, index: int) -> range:
        return range(self.size)[index * self.data.shard_size : (index + 1) * self.data.shard_size]

    def examples(
        self,
        samples: range,
        dialogues: list[Dialogue],
        generator: TextGenerator | None,
        tick: Callable[[], Any] = lambda: None,
        note: Note = lambda _: None,
    ) -> list[Example]:
        """Turn these samples into examples. Without a generator, the dialogues keep their given replies."""
        if generator is None:
            examples = []
            for dialogue in dialogues:
                examples += self.encoder.with_given_replies(dialogue)
                tick()
            return examples
        seeds = [self.recipe.seed << 32 | sample for sample in samples]
        if self.data.path is None:
            dialogues = self._generate_prompts(samples, seeds, generator, tick)
        temperature = self.data.temperature

        def generate(
            prompts: list[list[int]], seeds: list[int], limits: list[int], own: OwnRequests
        ) -> list[list[int]]:
            return generator(prompts, seeds, limits, temperature=temperature, tick=tick, own=own)

        return self.encoder.with_new_replies(dialogues, seeds, self.data.max_new_tokens, generate, note, temperature)

    def _generate_prompts(
        self, samples: range, seeds: list[int], generator: TextGenerator, tick: Callable[[], Any]
    ) -> list[Dialogue]:
        """Have the target generate the user's turn, continuing from one of data.self_prompt_openers."""
        tokenizer, prefix = self.encoder.tokenizer, self.encoder.user_prefix
        limit = min(self.data.self_prompt_tokens, (self.encoder.max_length - len(prefix)) // 3)
        choices = [encode(tokenizer, text, add_special_tokens=False)[:limit] for text in self.data.self_prompt_openers]
        openers = [choices[sample % len(choices)] for sample in samples]
        prompts = [prefix + opener for opener in openers]
        endings = generator(prompts, seeds, [limit] * len(seeds), temperature=1.0, tick=tick)
        texts = [
            tokenizer.decode(opener + ending, skip_special_tokens=True) for opener, ending in zip(openers, endings)
        ]
        return [Dialogue([{"role": "user", "content": text.strip()}, None]) for text in texts]


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest of stored text, which is empty while the text is unfinished."""
    path = folder / "manifest.json"
    return read_json(path) if path.exists() else {}


def _key(identity: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
