"""Trains draft heads by distilling them from a target model. run.py has the steps of a run."""

from typing import TYPE_CHECKING

from ..base.package import lazy_exports

if TYPE_CHECKING:
    from .generation_stage import generate
    from .run import train

__all__ = ["generate", "train"]
__getattr__ = lazy_exports(__name__, generate="generation_stage", train="run")
