"""The argument parser of every command, which suggests the nearest flag for one that is mistyped."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, NoReturn


class CommandParser(argparse.ArgumentParser):
    """A parser that takes no abbreviations, so that a new flag can never change what an old command means."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def parse_command(self, arguments: Sequence[str] | None = None) -> argparse.Namespace:
        """Parse flags and positional arguments in any order. Exit with status 2 if an argument is unknown."""
        args, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            self.exit(2, f"error: {self.describe_unknown(unknown)}\n")
        return args

    def describe_unknown(self, unknown: Sequence[str]) -> str:
        """Name the first unknown flag and the nearest known one. A flag's value is left out, since it may be a key."""
        flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
        if flag is None:
            return f"{unknown[0]} is one argument too many. {self.prog} --help lists the options."
        nearest = self._nearest_flag(flag)
        suggestion = "" if nearest is None else f" Did you mean {nearest}?"
        return f"{flag} is not supported.{suggestion} {self.prog} --help lists the options."

    def _nearest_flag(self, flag: str) -> str | None:
        """Find the flag that is spelled most like this one, or else the shortest that this one is the start of."""
        typed = flag.lstrip("-").replace("_", "-").lower()
        names = [option[2:] for action in self._actions for option in action.option_strings if option[:2] == "--"]
        completions = sorted((name for name in names if len(typed) > 2 and name.startswith(typed)), key=len)
        candidates = difflib.get_close_matches(typed, names, cutoff=0.8) or completions
        candidates = candidates or difflib.get_close_matches(typed, names, cutoff=0.7)
        return f"--{candidates[0]}" if candidates else None

    def error(self, message: str) -> NoReturn:
        """Report the mistake without the usage text, which would push it off the screen."""
        self.exit(2, f"error: {message}. {self.prog} --help lists the options.\n")
