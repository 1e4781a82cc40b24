from .package import version  # noqa: F401  # TEMPORARY
