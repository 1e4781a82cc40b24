"""Training on text that is already stored, such as that of --generate-only. Nothing is generated or tokenized."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from ...base.data.conversations import Dialogue
from ...base.data.folders import DEFAULT_SPLIT
from ...base.data.rows import Dropped
from ...base.errors import UserError
from ...base.models.source import ModelSource
from ..recipe import Recipe
from ..state.resuming import StoredRun
from ..state.run_folder import TEXT_RULES, RunFolder
from .corpus import Corpus
from .examples import REPLY, Encoder
from .identity import template_hash
from .shards import open_corpus, read_shards
from .text_folders import TextVersion, stored_versions


def with_settings_of_text(recipe: Recipe) -> Recipe:
    """If --data names stored text, take its length limit and its template options, unless the recipe sets them."""
    manifest = next((version.manifest for version in stored_versions(recipe.data.path)), {})
    names = {"max_length", "chat_template_kwargs"} & manifest.keys()
    unset = [name for name in names if name not in recipe.data.model_fields_set or not getattr(recipe.data, name)]
    return recipe.with_settings({f"data.{name}": manifest[name] for name in unset})


def make_corpus(recipe: Recipe, source: ModelSource, max_length: int, generator: str) -> Corpus:
    if versions := stored_versions(recipe.data.path):
        return StoredText(recipe, source, max_length, versions)
    return Corpus(recipe, source, max_length, generator)


class StoredText(Corpus):
    """Its key is its size and a hash of its tokens, so a run finds it again after the folder has moved or grown."""

    def __init__(self, recipe: Recipe, source: ModelSource, max_length: int, versions: list[TextVersion]) -> None:
        data = recipe.data
        if data.column is not None or data.subset is not None or data.split != DEFAULT_SPLIT:
            raise UserError(f"{data.path} holds stored text, which has no column, split or subset. Leave that out.")
        self.recipe, self.data, self._source, self._version = recipe, data, source, versions[0]
        self.encoder = Encoder(source, max_length, data.chat_template_kwargs)
        self.generates, self.dropped, self.ignored_fields = False, Dropped(), data.ignore_fields
        self._rules, self._older_run = TEXT_RULES, None
        self.size = min(data.num_samples or self._whole_size, self._whole_size)
        self._keep_text_of_run(RunFolder(recipe.folder), versions)
        if self._version.manifest["tokenizer"] != source.tokenizer_fingerprint:
            raise UserError(
                f"{data.path} holds token ids of {self._author}, and {source.name} has another tokenizer. "
                "Use that target, or generate text for this one from the prompts, with --generate-only."
            )

    def _keep_text_of_run(self, folder: RunFolder, versions: list[TextVersion]) -> None:
        """A run that has trained keeps its samples, unless it asks for more or it has finished and the text grew."""
        run = folder.stored_run()
        if run is None or not folder.has_weights() or not (size := _size_in_key(run.data_key)):
            return
        if len(versions) > 1:
            matching = (each for each in versions if self._key_of(each, size)[0] == run.data_key)
            self._version = next(matching, self._version)
        asked, asked_before = self.data.num_samples, run.settings.get("data.num_samples")
        if asked != asked_before or folder.is_finished():
            self.size = min(asked or self._whole_size, self._whole_size)
        else:
            self.size = min(size, self._whole_size)

    def agree(self, from_main: Callable[[Callable[[], Any]], Any]) -> None:
        """Take the first rank's version, because a job may have finished another while the ranks started."""
        self._version, self.size = from_main(lambda: (self._version, self.size))

    def with_size(self, samples: int) -> Corpus:
        text = copy.copy(self)
        text.recipe = self.recipe.with_settings({"data.num_samples": samples})
        text.data, text.size = text.recipe.data, min(samples, self._whole_size)
        vars(text).pop("key", None)
        return text

    @property
    def _whole_size(self) -> int:
        return self._version.manifest["size"]

    @property
    def _author(self) -> str:
        return self._version.manifest.get("target_name", "another model")

    @property
    def folder(self) -> Path:
        return self._version.folder

    @cached_property
    def key(self) -> str:
        return self._key_of(self._version, self.size)[0]

    def _key_of(self, version: TextVersion, size: int) -> tuple[str, int]:
        """Return the key of the first samples, which does not depend on the shards' size, and their examples' count."""
        tokens, lengths, count = hashlib.sha256(), hashlib.sha256(), 0
        for table in read_shards(version.folder, size, self.encoder.max_length):
            tokens.update(table["tokens"].combine_chunks().flatten().to_numpy().tobytes())
            lengths.update(table["length"].to_numpy().tobytes())
            count += len(table)
        return f"{size}-{tokens.hexdigest()[:12]}{lengths.hexdigest()[:4]}", count

    def earlier_size(self, run: StoredRun) -> tuple[int, int] | None:
        size = _size_in_key(run.data_key)
        if not 0 < size < self.size:
            return None
        key, examples = self._key_of(self._version, size)
        return (size, examples) if key == run.data_key else None

    def dialogues(self, dropped: Dropped) -> Iterator[Dialogue]:
        """Yield each example as a prompt and its last reply."""
        for table in read_shards(self.folder, self.size, self.encoder.max_length):
            for tokens, marks in zip(table["tokens"].to_pylist(), table["marks"].to_pylist()):
                if starts := [at for at in range(1, len(marks)) if marks[at] == REPLY != marks[at - 1]]:
                    yield Dialogue([], token_ids=tokens[: starts[-1]], reply_ids=tokens[starts[-1] :])

    @property
    def origin(self) -> str:
        manifest = self._version.manifest
        if "target" not in manifest:
            return "the user's prompts and replies"
        author = "another model" if self._has_other_weights else "the target"
        if "self_prompt_tokens" in manifest:
            return f"prompts and replies that {author} generated"
        return f"the user's prompts, with replies that {author} generated"

    @property
    def _has_other_weights(self) -> bool:
        """Compare the fingerprints, ignoring the quantization that follows the + in each."""
        theirs, ours = self._version.manifest.get("target"), self._source.fingerprint
        if theirs is None or ours is None:  # A target that has no fingerprint is stored by its name.
            return theirs == self._author != self._source.recorded_name
        return theirs.partition("+")[0] != ours.partition("+")[0]

    def notes_on_stored_text(self) -> list[str]:
        manifest, path, notes = self._version.manifest, self.data.path, []
        if self._has_other_weights:
            notes.append(
                f"warning: the replies in {path} were generated by other weights ({self._author}) than those of "
                f"{self._source.name}. A head learns best from its own target's replies."
            )
        elif (
            "target" in manifest and (rounding := manifest["target"].partition("+")[2] or None) != self._source.rounding
        ):
            theirs, ours = rounding or "none", self._source.rounding or "none"
            notes.append(f"note: the replies in {path} were generated with quantization {theirs}, not {ours}.")
        if manifest.get("chat_template") != template_hash(self._source):
            notes.append(f"warning: the text in {path} was rendered by another chat template than the target's.")
        if manifest["max_length"] > self.encoder.max_length:
            notes.append(f"note: any example in {path} is cut at data.max_length ({self.encoder.max_length}).")
        if (self.data.num_samples or 0) > self._whole_size and self.recipe.time is None:
            notes.append(f"note: {path} has only {self._whole_size} samples. --generate-only can add more.")
        return notes

    def stored_samples(self, among_first: int | None = None) -> int:
        return min(self.size, among_first or self.size)

    def missing(self) -> list[int]:
        return []

    def protect_folder(self) -> None:
        """The folder is only read, and may be another user's."""

    def write_manifest(self) -> None:
        """The text is finished."""

    def open(self) -> Any:
        return open_corpus(self.folder, self.size, self.encoder.max_length)


def _size_in_key(key: str) -> int:
    """Return the number of samples in the key of a `StoredText`, or 0 for any other key."""
    size, dash, _ = key.partition("-")
    return int(size) if dash and size.isdigit() else 0
