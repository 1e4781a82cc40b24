"""The errors that a user can act on, and the wrapper that makes commands report them."""

import difflib
import io
import logging
import sys
from collections.abc import Callable, Iterable
from typing import NoReturn


class UserError(ValueError):
    """The input is wrong. The message names the cause and a remedy, and commands print it without a traceback."""


class UnavailableError(UserError):
    """The model may be fine, but the Hub does not provide it, or transformers cannot load it on this machine."""


class UnservableError(UserError):
    """The engine cannot run this model, although transformers may be able to."""

    @staticmethod
    def because(name: str, cause: str) -> "UnservableError":
        return UnservableError(
            f"the engine cannot run {name}: {cause}\n"
            "train-head can still train a head for it, and eval-head gives that head's teacher-forced acceptance."
        )


def first_line(error: BaseException) -> str:
    """Return the error's first line. If that ends in a colon, include the next line too."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


def is_out_of_memory(error: BaseException) -> bool:
    """Recognize a failed allocation. On a CPU, PyTorch raises a plain RuntimeError, so the message must be checked."""
    phrases = ("out of memory", "allocate memory", "bad_alloc")
    from_torch = isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
    return from_torch or isinstance(error, MemoryError)


def suggest(name: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = choices if len(choices) == 1 else difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def check_platform() -> None:
    if sys.platform == "win32":
        raise UserError("drafthead runs on Linux and macOS, but not on Windows itself. Install it under WSL 2.")


def run_command(command: Callable[[], int | None]) -> NoReturn:
    """Run a command with logging set up, and exit. Errors that the user can act on get one line and status 2."""
    logger = logging.getLogger("drafthead")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may not cover users' text.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        check_platform()
        sys.exit(command())
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (MemoryError, RuntimeError) as error:
        if "determine home directory" in str(error):  # from Path.expanduser
            print("error: a path starts with ~, but there is no such home folder. Give it in full.", file=sys.stderr)
        elif is_out_of_memory(error):
            print(f"error: out of memory ({first_line(error)}). Free some, or raise the limit.", file=sys.stderr)
        else:
            raise
        sys.exit(2)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "interrupted", file=sys.stderr)
        sys.exit(130)
