"""The target, in the forms that a run needs: a writer of replies, a source of features, and the teacher."""

from __future__ import annotations

import functools
import logging
from dataclasses import replace
from typing import Any

from ...base.errors import UnservableError, first_line
from ...base.hardware import release_memory
from ...serve.engine import Engine
from ...serve.loading import Models
from ..data.endpoint import endpoint_writer
from ..data.generation import Writer, engine_options, engine_writer, transformers_writer
from ..planning.plan import Plan
from ..progress import stage
from .features import READING, EngineFeatures, FeatureFile
from .transformers_model import Teacher

logger = logging.getLogger(__name__)
PREFILL_BATCH = 4  # texts
PREFILL_PAGE = 4  # tokens; texts share a prefix by whole pages


class RunningTarget:
    """Each form loads when it is first asked for."""

    def __init__(self, plan: Plan, accelerator: Any, free_bytes: int) -> None:
        self.plan, self.device, self.ranks = plan, accelerator.device, accelerator.num_processes
        both_fit = plan.footprint().total(plan.longest_example) + plan.footprint().target <= free_bytes
        self._wants_engine_features = plan.engine_gives_features and both_fit
        self._writer: Writer | None = None

    @functools.cached_property
    def teacher(self) -> Teacher:
        return Teacher.load(self.plan.source, self.plan.dtype, self.device, self.plan.sharding)

    @functools.cached_property
    def _models(self) -> Models | None:
        """The engine's copy; None if it cannot run the target."""
        if not self.plan.engine_writes:
            return None
        recipe = self.plan.recipe
        try:
            models = Models(recipe.target, None, None, engine_options(recipe, self.device, self.plan.max_length))
            _ = models.target
            return models
        except UnservableError as error:  # some families show their fault only once they have loaded
            logger.warning("note: %s\nReplies will come from transformers.", first_line(error))
        release_memory()
        return None

    @functools.cached_property
    def features(self) -> EngineFeatures | None:
        """None if they are to come from the teacher."""
        if not self._wants_engine_features or self._models is None or not self._models.exact:
            return None
        kept = FeatureFile(self.plan.recipe.folder, self.plan.kept_feature_bytes, self.ranks)
        return EngineFeatures(self._models.target, self.plan.taps, kept)

    def writer(self) -> Writer:
        plan = self.plan
        if self._writer is not None:
            return self._writer
        if plan.recipe.data.endpoint:
            self._writer = endpoint_writer(plan.recipe, plan.source)
        elif self._models is None:
            self._writer = transformers_writer(self.teacher, plan.source.eos_token_ids)
        else:
            self._writer = engine_writer(plan.recipe, self.device, plan.max_length, self._models, self.features)
        return self._writer

    def stop_writing(self) -> None:
        """Free the KV pool, and the engine's weights too unless features come from them."""
        self._writer = None
        if self.features is None:
            self._models = None
        release_memory()

    def prefill_features(self, dataset: Any) -> None:
        """Keep those that writing the text did not, as far as there is room. A shared system prompt runs once."""
        features, models = self.features, self._models
        assert features is not None and models is not None
        options = engine_options(self.plan.recipe, self.device, self.plan.max_length)
        options = replace(options, block_size=PREFILL_PAGE, kv_cache_tokens=PREFILL_BATCH * self.plan.max_length)
        start_engine = functools.cache(
            lambda: Engine.keeping_features(models, options, features.taps, features.kept.put)
        )
        with stage(READING, len(dataset), "text") as reading:
            for rows in dataset.iter(PREFILL_BATCH):
                texts = [text for text in rows["tokens"] if len(text) > 1 and text not in features.kept]
                if texts and features.has_room_for(sum(map(len, texts))):
                    start_engine().prefill(texts)
                reading.update(len(rows["tokens"]))

    def checked_features(self, text: list[int]) -> EngineFeatures | None:
        """`features`, if they are the teacher's for `text`."""
        if self.features is not None and not self.features.agree_with(self.teacher, text):
            self._drop_features()
        return self.features

    def close(self) -> None:
        """Let go of every form."""
        self._drop_features()
        self._writer = None
        vars(self).pop("teacher", None)

    def _drop_features(self) -> None:
        if features := vars(self).get("features"):
            features.kept.close()
        self.features = self._models = None
