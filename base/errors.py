"""Errors that the user can act on, and how commands report them."""

import difflib
import io
import logging
import sys
from collections.abc import Callable, Iterable
from typing import NoReturn


class UserError(ValueError):
    """Bad input. The message names the cause and the way out; commands print it without a traceback."""


class UnavailableError(UserError):
    """A model that may be sound, but that the Hub does not provide or transformers does not load here."""


class UnservableError(UserError):
    """A model that the engine cannot run, although transformers may."""

    @staticmethod
    def because(name: str, cause: str) -> "UnservableError":
        return UnservableError(
            f"the engine cannot run {name}: {cause}\n"
            "train-head can still train a head for it, and eval-head gives that head's teacher-forced acceptance."
        )


def first_line(error: BaseException) -> str:
    """And the next one too, if the first only announces it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch reports a failed allocation as a RuntimeError, which on a CPU only its words set apart."""
    phrases = ("out of memory", "allocate memory", "bad_alloc")
    from_torch = isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
    return from_torch or isinstance(error, MemoryError)


def suggest(name: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = choices if len(choices) == 1 else difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def run_command(command: Callable[[], int | None]) -> NoReturn:
    logger = logging.getLogger("drafthead")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(command())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"error: out of memory ({first_line(error)}). Free some, or raise the limit.", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "interrupted", file=sys.stderr)
        sys.exit(130)
