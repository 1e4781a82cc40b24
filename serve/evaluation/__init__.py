"""The evaluation checks that drafting leaves the output unchanged, and measures what drafting gains.

Other layers use only the names that this package exports. Start reading at `evaluate` in run.py.
"""

from typing import TYPE_CHECKING

from ...base.package import lazy_exports

if TYPE_CHECKING:
    from .diagnosis import TrainingRecord
    from .gain import check_gain
    from .prompts import load_prompts
    from .report import Report
    from .results import Advice, CurvePoint, LearningCurve
    from .run import evaluate
    from .tracking import report_media, start_wandb_run

__all__ = [
    "Advice",
    "CurvePoint",
    "LearningCurve",
    "Report",
    "TrainingRecord",
    "check_gain",
    "evaluate",
    "load_prompts",
    "report_media",
    "start_wandb_run",
]
__getattr__ = lazy_exports(
    __name__,
    Advice="results",
    CurvePoint="results",
    LearningCurve="results",
    Report="report",
    TrainingRecord="diagnosis",
    check_gain="gain",
    evaluate="run",
    load_prompts="prompts",
    report_media="tracking",
    start_wandb_run="tracking",
)
