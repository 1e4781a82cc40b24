"""The settings of an evaluation. The flags, the checks, the replay command and the report all derive from them."""

# ruff: noqa: RUF009 (the calls in the defaults return dataclass fields)
import argparse
import json
import os
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ..options import integer_list
from ..settings import Integer, Integers, Number, Strings, Switch, check_fields, is_within, number, setting, switch

MAX_BATCH_SIZE = 4096
# Each mode, and what it cannot be combined with.
CONFLICTS = {
    "acceptance_only": ("min_speedup", "min_gain", "reference", "stress", "batch_sizes", "server"),
    "server": ("min_speedup", "min_gain", "stress", "batch_sizes", "time_limit", "several heads", "several targets"),
    "time_limit": ("stress", "batch_sizes", "several heads", "several targets"),
    "several targets": ("several heads", "reference"),
}
IN_REPORT, IN_REPLAY = "report", "replay"


def _shown(declared: Any, *places: str) -> Any:
    """Mark a field as one that the report's settings list, or that the command to replay a divergence repeats."""
    return field(default=declared.default, metadata={**declared.metadata, "shown": places})


def _text(default: str | None, metavar: str = "NAME", **flag: Any) -> Any:
    return setting(default, "a string", metavar=metavar, **flag)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object such as '{{"enable_thinking": false}}'""")
    return value


def _are_batch_sizes(sizes: Any) -> bool:
    return all(isinstance(size, Integral) and is_within(size, 1, MAX_BATCH_SIZE) for size in sizes)


@dataclass(frozen=True)
class EvalSettings:
    """The keyword arguments of `evaluate`, other than the engine's options. Those with a help text are also flags."""

    # Which prompts to use
    column: str | None = _text(None, help="Read the prompts from this column.")
    split: str = _text("train", help="Read this split of a folder or dataset.")
    subset: str | None = _text(None, help="Read this subset of a folder or dataset.")
    chat_template_kwargs: Any = setting(
        None,
        "a mapping",
        help="Pass these options to the chat template. A row's own options win. (default: those of the head's run)",
        type=_json_object,
        metavar="JSON",
    )
    ignore_fields: Strings = setting(
        (),
        "a list of the names of fields",
        lambda names: not isinstance(names, str) and all(isinstance(name, str) for name in names),
        help="Leave these fields, or all, out of each row's request, such as temperature,max_tokens.",
        type=lambda names: [name.strip() for name in names.split(",")],
        metavar="A,B",
    )
    num_prompts: Integer | None = number(None, 1, whole=True, help="Use only the first N prompts.")
    max_turns: Integer | None = number(None, 1, whole=True, help="Use only the first N turns of each prompt.")
    prompt_source: str | None = _text(None)  # how the report describes the prompts

    # What to measure
    max_tokens: Integer = _shown(
        number(128, 1, whole=True, help="Generate at most N tokens per reply, unless a row has its own limit."),
        IN_REPORT,
        IN_REPLAY,
    )
    temperature: Number = _shown(
        number(
            0.0, 0, 100, help="Measure rows without sampling settings at this temperature. The comparison is greedy."
        ),
        IN_REPORT,
    )
    acceptance_only: Switch = switch(
        False, help="Measure only the acceptance length, in batches. Nothing is compared or timed.", action="store_true"
    )
    batch_sizes: Integers = setting(
        (),
        f"a list of integers from 1 to {MAX_BATCH_SIZE}",
        _are_batch_sizes,
        help="Also measure the speed at these batch sizes. A forecast is for these alone.",
        aliases=["--concurrency"],
        type=integer_list,
        metavar="A,B,C",
    )
    min_acceptance: Number | None = number(None, 1, 100, help="Fail if the acceptance length is below F.")
    min_speedup: Number | None = number(None, 0, 100, help="Fail if the speed-up is below F.")
    min_gain: Number | None = number(
        None, 0, 100, help="Fail if the speed with the head is below F times the speed with lookup alone."
    )

    # How to compare the output
    reference: str | Path | None = _shown(
        _text(None, help="Compare with this transformers model. (default: the target)", metavar="MODEL"), IN_REPLAY
    )
    tolerance: Number | None = _shown(
        number(None, 0, 100, help="Count a logprob gap of up to F as a near-tie. (default: depends on the dtype)"),
        IN_REPORT,
        IN_REPLAY,
    )
    injection: Switch | None = _shown(
        setting(
            None,
            "True or False",
            help="At a divergence, force the reference's token and keep comparing. (default: on)",
            action=argparse.BooleanOptionalAction,
        ),
        IN_REPORT,
        IN_REPLAY,
    )
    stress: Switch = switch(
        False, help="Also compare the output under preemption and with small prefill chunks.", action="store_true"
    )

    # Where and how to run
    server: str | None = _shown(
        _text(None, help="Evaluate this OpenAI-compatible server. Its key is read from OPENAI_API_KEY.", metavar="URL"),
        IN_REPLAY,
    )
    server_model: str | None = _shown(
        _text(None, help="Ask the server for this model, if it has several."), IN_REPORT, IN_REPLAY
    )
    time_limit: Number | None = number(
        None, 0, help="Take only as many prompts as fit in this time.", metavar="SECONDS"
    )
    progress: Switch = switch(False)  # whether to show progress bars

    def __post_init__(self) -> None:
        check_fields(self)
        if self.server_model is not None and self.server is None:
            raise UserError("server_model names a model of a server. Give the server's URL too.")

    def refuse_conflicts(self, num_heads: int, num_targets: int) -> None:
        asked = {"acceptance_only": self.acceptance_only, "stress": self.stress, "batch_sizes": len(self.batch_sizes)}
        optional = ("min_speedup", "min_gain", "reference", "server", "time_limit")
        asked |= {name: vars(self)[name] is not None for name in optional}
        asked |= {"several heads": num_heads > 1, "several targets": num_targets > 1}
        for mode, others in CONFLICTS.items():
            for other in others:
                if asked[mode] and asked[other]:
                    raise UserError(f"{mode} cannot be combined with {other}. Leave one out, or evaluate twice.")

    def with_environment(self) -> "EvalSettings":
        """Take `tolerance` and `injection` from their environment variables, unless they were given."""
        tolerance, injection = self.tolerance, self.injection
        if tolerance is None and (text := os.environ.get("DRAFTHEAD_TOLERANCE")):
            try:
                tolerance = float(text)
            except ValueError:
                raise UserError(f"DRAFTHEAD_TOLERANCE must be a number, not {text!r}.") from None
        if injection is None:
            text = os.environ.get("DRAFTHEAD_INJECTION", "").lower()
            if text not in ("", "1", "true", "on", "0", "false", "off"):
                raise UserError(f"DRAFTHEAD_INJECTION must be 1 or 0, not {text!r}.")
            injection = text not in ("0", "false", "off")
        return replace(self, tolerance=tolerance, injection=bool(injection))

    def shown(self, place: str) -> dict[str, Any]:
        """Return the settings that have a value and are marked for `place`, which is IN_REPORT or IN_REPLAY."""
        marked = [item.name for item in fields(self) if place in item.metadata.get("shown", ())]
        return {name: getattr(self, name) for name in marked if getattr(self, name) is not None}
