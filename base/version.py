"""The installed version, for `--version` and the server."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("drafthead")
    except metadata.PackageNotFoundError:  # a checkout that is only on the path
        return "unknown"
