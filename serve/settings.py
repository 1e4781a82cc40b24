"""Declaring the fields of a settings dataclass, checking their values, and deriving command-line flags from them.

A field is declared once, with its default, its check, its help text and the way its flag is spelled:

    @dataclass(frozen=True)
    class ServerSettings:
        port: Integer = number(8000, 0, 65535, whole=True, help="Listen on this port.")

        def __post_init__(self) -> None:
            check_fields(self)

`add_flags(parser, ServerSettings)` then adds `--port N`, and `ServerSettings(**given_flags(args, ServerSettings))`
builds the settings. A module that declares settings must not use `from __future__ import annotations`, because
huggingface_hub, which checks the types, skips those that are strings.
"""

import argparse
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field, fields, make_dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, SupportsInt

from ..base.errors import UserError, suggest

if TYPE_CHECKING:
    Integer = int
    Number = float
    Switch = bool
    Strings = Sequence[str]
    Integers = Sequence[int]
    Biases = Mapping[int, float]
    Spec = Mapping[str, Any]
else:  # The types that are checked at run time are wider, so that NumPy's numbers, booleans and arrays pass.
    Integer, Number, Switch = Integral, Real, bool | None | SupportsInt
    Strings, Integers, Biases, Spec = Collection, Collection, Mapping, Mapping


def setting(
    default: Any,
    expected: str,
    accepts: Callable[[Any], bool] = lambda _: True,
    *,
    known: Collection[str] = (),
    **flag: Any,
) -> Any:
    """Declare a field. Its value must have the field's type and, unless it is None, satisfy `accepts`.

    `expected` completes the error message "NAME must be ...". If `known` is given, the value must be one of those
    names. The field gets a flag if it has a `help` text. `flag` holds the keywords of argparse's `add_argument`, and
    optionally `aliases`, a list of further spellings.
    """

    def validator(value: Any) -> None:
        if value is not None and not accepts(value):
            raise ValueError(expected)

    return field(default=default, metadata={"validator": validator, "expected": expected, "known": known, "flag": flag})


def number(default: float | None, low: float, high: float = math.inf, *, whole: bool = False, **flag: Any) -> Any:
    """Declare a number from `low` to `high`."""
    flag = {"type": int if whole else float, "metavar": "N" if whole else "F"} | flag
    return setting(default, _describe_range(low, high, whole), lambda value: is_within(value, low, high), **flag)


def switch(default: bool, **flag: Any) -> Any:
    """Declare a boolean, whose flags are `--name` and `--no-name`."""
    flag.setdefault("action", argparse.BooleanOptionalAction)
    return setting(default, "True or False", **flag)


def choice(default: str | None, known: Collection[str], **flag: Any) -> Any:
    """Declare a field that holds one of the `known` names."""
    flag.setdefault("choices", list(known))
    return setting(default, " or ".join(known), known=known, **flag)


def add_flags(parser: argparse._ActionsContainer, declaration: type) -> None:
    """Add a flag to a parser or argument group for each field of the dataclass that has a help text."""
    for item in fields(declaration):
        flag = dict(item.metadata.get("flag", {}))
        if "help" not in flag:
            continue
        has_no_default = item.default is None or item.default is False or item.default == ()
        if not has_no_default and "(default:" not in flag["help"]:
            flag["help"] += f" (default: {'on' if item.default is True else item.default})"
        spellings = [f"--{item.name.replace('_', '-')}", *flag.pop("aliases", ())]
        parser.add_argument(*spellings, default=argparse.SUPPRESS, **flag)


def given_flags(args: argparse.Namespace, declaration: type) -> dict[str, Any]:
    """Return the values of the flags that the user typed, by field name. The other fields keep their defaults."""
    return {item.name: getattr(args, item.name) for item in fields(declaration) if hasattr(args, item.name)}


def check_fields(settings: Any) -> None:
    """Raise `UserError` for the first field of a frozen dataclass that does not fit its declaration."""
    from huggingface_hub.errors import StrictDataclassFieldValidationError

    checked: Any = object.__new__(_strict_copy(settings.__class__))
    for item in fields(settings):
        value = getattr(settings, item.name)
        if value is item.default or not item.metadata:
            continue
        try:
            setattr(checked, item.name, value)
        except StrictDataclassFieldValidationError:
            raise UserError(f"{item.name} must be {item.metadata['expected']}, not {value!r:.60}.") from None
        if (known := item.metadata["known"]) and value is not None and value not in known:
            raise UserError(f"{item.name} {value!r} is unknown. {suggest(str(value), known)}")


@functools.cache
def _strict_copy(frozen: type) -> type:
    """Return a mutable copy of the class, because `strict` checks assignments and a frozen dataclass makes none."""
    from huggingface_hub.dataclasses import strict

    declarations = [(item.name, item.type, field(metadata=item.metadata)) for item in fields(frozen)]
    return strict(make_dataclass(frozen.__name__, declarations))


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """Raise `UserError` unless the value is None or in the range.

    This is for an argument that is not a field, and for a field whose range depends on another field.
    """
    if value is None:
        return
    if not isinstance(value, Integral if whole else Real) or not is_within(value, low, high):
        raise UserError(f"{name} must be {_describe_range(low, high, whole)}, not {value!r:.60}.")


def is_within(value: Any, low: float, high: float) -> bool:
    return not isinstance(value, bool) and low <= value <= high


def _describe_range(low: float, high: float, whole: bool) -> str:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    return f"{'an integer' if whole else 'a number'} {span}"
