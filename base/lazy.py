from .package import lazy_exports  # noqa: F401  # TEMPORARY
