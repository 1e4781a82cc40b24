"""The inference engine, its HTTP server and its evaluation."""

from typing import TYPE_CHECKING

from ..base.package import lazy_exports
from .params import SamplingParams

if TYPE_CHECKING:
    from .engine import Engine
    from .evaluation.forecast.run import forecast
    from .evaluation.report import Report
    from .evaluation.run import evaluate

__all__ = ["Engine", "Report", "SamplingParams", "evaluate", "forecast"]
__getattr__ = lazy_exports(
    __name__, Engine="engine", Report="evaluation.report", evaluate="evaluation.run", forecast="evaluation.forecast.run"
)
