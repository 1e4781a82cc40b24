from ....base.data.call_forms import REASONING_PARSERS, TOOL_CALL_PARSERS  # noqa: F401  # TEMPORARY
