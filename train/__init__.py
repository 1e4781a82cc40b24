"""Distilling draft heads from a target model."""

from typing import TYPE_CHECKING

from ..base.lazy import lazy_exports

if TYPE_CHECKING:
    from .run import train

__all__ = ["train"]
__getattr__ = lazy_exports(__name__, train="run")
