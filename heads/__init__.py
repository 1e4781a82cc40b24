"""Draft heads: their weights, their maths and their file formats."""

from typing import TYPE_CHECKING

from .errors import UserError
from .lazy import lazy_exports

if TYPE_CHECKING:
    from .checkpoint import load_head
    from .export import export_head

__all__ = ["UserError", "export_head", "load_head"]
__getattr__ = lazy_exports(__name__, load_head="checkpoint", export_head="export")
