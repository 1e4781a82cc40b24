"""Opening a model by the name that the user gave."""

from __future__ import annotations

from pathlib import Path

from .gguf.file import is_gguf
from .gguf.source import GgufSource
from .overrides import Overrides
from .source import ModelSource


def open_model(
    name: str | Path,
    trust_remote_code: bool = False,
    quantization: str | None = None,
    overrides: Overrides | None = None,
) -> ModelSource:
    """Open `name`, which is a folder, a GGUF file, or a model on the Hugging Face Hub."""
    kind = GgufSource if is_gguf(name) else ModelSource
    return kind(name, trust_remote_code, quantization, overrides)
