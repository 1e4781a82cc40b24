from .weights import EightBit, round_rows  # noqa: F401  # TEMPORARY
