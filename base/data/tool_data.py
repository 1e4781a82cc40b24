from .dropped import from_json_text  # noqa: F401  # TEMPORARY
