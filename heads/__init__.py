"""Draft heads: their configs, their PyTorch modules and their file formats."""

from typing import TYPE_CHECKING

from ..base.errors import UserError
from ..base.package import lazy_exports

if TYPE_CHECKING:
    from .formats.checkpoint import load_head
    from .formats.export import export_head

__all__ = ["UserError", "export_head", "load_head"]
__getattr__ = lazy_exports(__name__, load_head="formats.checkpoint", export_head="formats.export")
