from .weights import ROUNDINGS  # noqa: F401  # TEMPORARY
