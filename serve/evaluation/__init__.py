"""The evaluation checks that drafting leaves the output unchanged, and measures what drafting gains.

Other layers use only the names that this package exports. Start reading at `evaluate` in run.py.
"""

from typing import TYPE_CHECKING

from ...base.lazy import lazy_exports

if TYPE_CHECKING:
    from .prompts import load_prompts
    from .report import CurvePoint, LearningCurve, Report
    from .run import evaluate

__all__ = ["CurvePoint", "LearningCurve", "Report", "evaluate", "load_prompts"]
__getattr__ = lazy_exports(
    __name__, CurvePoint="report", LearningCurve="report", Report="report", evaluate="run", load_prompts="prompts"
)
