"""The one interface through which a run uses its target.

Two backends stand behind it. The engine generates text whenever it can run the target, and on a CPU it also provides
the features. transformers provides the logits, and whatever the engine does not. One `FeatureCache` stands in front of
the backend that provides the features.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from ...base.errors import UnservableError, first_line
from ...base.hardware import release_memory
from ...serve.loading import Models
from ..data.endpoint import EndpointGenerator
from ..data.excerpts import Excerpts
from ..data.generation import TextGenerator
from ..planning.plan import Plan
from ..progress import spending
from .engine_model import EngineModel
from .features import DiskStore, FeatureCache, Features, Positions, Text
from .transformers_model import TeacherModel

logger = logging.getLogger(__name__)
COMPARED_TOKENS = 32
MOST_PREFILLED_EXAMPLES = 20_000  # With more, training starts at once, and its first epoch fills the cache.
# The engine's features may differ from transformers' by this much, relative to their norm.
FLOAT32_TOLERANCE = 0.01
QUANTIZED_TOLERANCE = 0.1


class Teacher:
    """The target as a source of text, features and logits. Each backend is loaded when it is first needed."""

    def __init__(self, plan: Plan, accelerator: Any, free_bytes: int) -> None:
        """Load nothing yet. `free_bytes` is the memory that each rank has while nothing of the run is loaded."""
        self.plan, self.device, self._ranks = plan, accelerator.device, accelerator.num_processes
        self._free_bytes, self._cached_bytes = free_bytes, 0
        self.loading_seconds: dict[str, float] = {}  # for each backend that has been loaded
        footprint = plan.footprint()
        both_backends_fit = footprint.total(plan.longest_example) + footprint.target <= free_bytes
        self._wants_engine_features = plan.engine_gives_features and both_backends_fit

    def close(self) -> None:
        self._close_engine_cache()
        self._unload("cache", "model", "_engine")

    @cached_property
    def model(self) -> TeacherModel:
        with self._loading("transformers"):
            plan = self.plan
            return TeacherModel.load(plan.source, plan.dtype, self.device, plan.sharding, plan.keeps_target_narrow)

    @contextlib.contextmanager
    def _loading(self, backend: str) -> Iterator[None]:
        started = time.monotonic()
        with spending("loading"):
            yield
        self.loading_seconds[backend] = time.monotonic() - started

    def generator(self) -> TextGenerator:
        """Start generating text. Drop the generator and call `stop_generating` to free its memory."""
        plan = self.plan
        if plan.recipe.data.endpoint:
            return EndpointGenerator(plan.recipe, plan.source)
        if plan.engine_generates and not self._wants_engine_features:
            self._unload("cache", "model")  # The engine needs their memory.
        if self._engine is None:
            return self.model.generator(plan.source)
        excerpts = plan.excerpts
        kept_tokens = excerpts.context and excerpts.before_reply + plan.recipe.data.max_new_tokens
        return self._engine.generator(self._engine_cache, kept_tokens)

    def stop_generating(self) -> None:
        """Free the KV pool, and also the engine's weights unless they provide the features."""
        if vars(self).get("_engine_cache") is None:
            self._unload("_engine")
        release_memory()

    @property
    def replies_depend_on_batch(self) -> bool:
        """Whether a reply can change with the other prompts that are generated together with it."""
        return not self.plan.recipe.data.endpoint and (self._engine is None or not self._engine.exact)

    @property
    def engine_models(self) -> Models | None:
        """Return the engine's copy of the target, or None if the engine cannot run it."""
        return None if self._engine is None else self._engine.models

    @cached_property
    def cache(self) -> FeatureCache:
        """Return the feature cache. The engine fills it if its features agree with those of transformers."""
        if self._engine_cache is not None and self._engine is not None:
            tolerance = QUANTIZED_TOLERANCE if self._engine.has_quantized_inputs else FLOAT32_TOLERANCE
            if features_agree(self._engine_cache, self.model, self.plan.probe_tokens[:COMPARED_TOKENS], tolerance):
                return self._engine_cache
        self._close_engine_cache()
        self._unload("_engine")
        return FeatureCache(self.model, self.plan.taps)

    def features_of(self, texts: Sequence[Text], positions: Sequence[Positions] = ()) -> Features:
        return self.cache.features_of(texts, positions)

    def prepare_features(self, dataset: Any, excerpts: Excerpts, fill_cache: bool) -> None:
        """Load the backend that provides the features, and optionally compute them once for all epochs."""
        cache = self.cache
        if not fill_cache:
            return
        if cache is self._engine_cache and len(dataset) > MOST_PREFILLED_EXAMPLES:
            return
        if cache is not self._engine_cache:  # transformers' features are cached only if all of them fit.
            lengths = excerpts.lengths(dataset)
            needed = int(lengths.sum()) * self.plan.feature_bytes_per_token
            spare = self._free_bytes - self.plan.footprint().total(excerpts.most_rows(int(lengths.max())))
            if needed > min(spare, self.plan.feature_cache_bytes(on_disk=False)):
                return
            cache.store.room = self._cached_bytes = needed
        cache.fill(dataset, excerpts)

    @property
    def free_bytes(self) -> int:
        """The memory that is left for transformers' copy of the target, the head and a step."""
        engine_bytes = self.plan.footprint().target if self._wants_engine_features else 0
        return self._free_bytes - engine_bytes - self._cached_bytes

    @cached_property
    def _engine(self) -> EngineModel | None:
        """Load the engine's copy of the target, or return None if the engine cannot run it."""
        if not self.plan.engine_generates:
            return None
        try:
            with self._loading("engine"):
                return EngineModel(self.plan.recipe, self.device, self.plan.max_length)
        except UnservableError as error:  # Some families can be refused only after their weights have loaded.
            logger.warning("note: %s\nReplies will come from transformers.", first_line(error))
        release_memory()
        return None

    @cached_property
    def _engine_cache(self) -> FeatureCache | None:
        """The cache of the engine's features, or None if transformers is to provide them."""
        if not self._wants_engine_features or self._engine is None or not self._engine.exact:
            self._wants_engine_features = False
            return None
        store = DiskStore(self.plan.recipe.folder, self.plan.feature_cache_bytes(on_disk=True), self._ranks)
        return FeatureCache(self._engine, self.plan.taps, store)

    def _close_engine_cache(self) -> None:
        if (cache := vars(self).get("_engine_cache")) is not None:
            cache.store.close()
        self._engine_cache, self._wants_engine_features = None, False

    def _unload(self, *names: str) -> None:
        """Free these cached properties, which load again if they are used again."""
        loaded = [name for name in names if vars(self).get(name) is not None]
        for name in loaded:
            delattr(self, name)
        if loaded:
            release_memory()


def features_agree(cache: FeatureCache, model: TeacherModel, text: Text, tolerance: float) -> bool:
    """Compare the cache's features for one text with transformers', and warn if they differ.

    They differ if a family does something between the engine's final state and its output layer, such as scaling it.
    """
    ours, theirs = cache.features_of([text]), FeatureCache(model, cache.head_taps).features_of([text])
    relative_errors = [(one - other).norm(dim=-1) / other.norm(dim=-1) for one, other in zip(ours, theirs)]
    error = max(float(errors[0, :-1].median()) for errors in relative_errors)
    if error <= tolerance:
        return True
    logger.warning(
        "note: the engine's features differ from transformers' by %.0f%%, so they are not used.", 100 * error
    )
    return False
