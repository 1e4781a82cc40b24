# TEMPORARY
from .validation import check_json_limits as check_outline  # noqa: F401
