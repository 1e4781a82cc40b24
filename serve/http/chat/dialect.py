from ....base.data.dialect import Dialect  # noqa: F401  # TEMPORARY
