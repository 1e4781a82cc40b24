"""Runs commands as steps with time limits, and keeps a report of them that can be attached to a bug report.

Each step is a process of its own, so one that fails, crashes, hangs or runs out of memory stops no other. This module
imports neither torch nor drafthead, so that it can also report that they do not import.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FIGURE = "figure: "  # a step reports a result by printing this, followed by JSON
TIME_LIMIT = 560  # in seconds; this leaves room within 10 minutes for stopping the last steps
RESERVED_SECONDS = 15  # a step leaves this much time to each turn of steps after it
LAST_LINES, LONGEST_LINE = 60, 400  # how much of a step's output the report keeps
PACKAGES = ("torch", "triton", "transformers", "numpy", "pytest", "flash-linear-attention", "causal-conv1d")
OUT_OF_MEMORY = re.compile(
    "OutOfMemoryError|MemoryError|out of memory|does not fit on|not fit in the memory|no memory is"
)
SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}  # fmt: skip
DESCRIBE_CARD = f"""
import json, os, shutil, subprocess, sys, torch
def show(name, value): print({FIGURE!r} + json.dumps({{"name": name, "value": value}}))
show("C compiler", bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")))
show("CUDA or ROCm", torch.version.cuda or torch.version.hip)
if shutil.which("nvidia-smi"):
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    show("driver", subprocess.run(query, capture_output=True, text=True).stdout.strip())
if torch.cuda.is_available():
    show("card", torch.cuda.get_device_name())
    show("compute capability", "%d.%d" % torch.cuda.get_device_capability())
    for name, size in zip(("free GiB", "GiB"), torch.cuda.mem_get_info()): show(name, round(size / 2**30, 1))
elif "--tiny" not in sys.argv:
    sys.exit("error: torch sees no GPU. To try this without one, at toy sizes, add ARGS=--tiny.")
"""


@dataclass
class Step:
    name: str
    arguments: Sequence[str]  # for Python
    time_limit: float
    result: str = "not run"  # then "running", and then "passed" or the way in which it failed
    seconds: float = 0.0
    output: str = ""
    figures: list[dict[str, Any]] = field(default_factory=list)

    def for_report(self) -> dict[str, Any]:
        lines = [line[:LONGEST_LINE] for line in self.output.splitlines() if line and not line.startswith(FIGURE)]
        warnings = list(dict.fromkeys(line for line in lines if line.startswith(("warning:", "note:"))))
        entry = {"name": self.name, "result": self.result, "seconds": round(self.seconds, 1), "figures": self.figures}
        if self.result == "passed":
            return entry | {"warnings": warnings[:LAST_LINES], "output": lines[-1:]}
        return entry | {"warnings": warnings[:LAST_LINES], "arguments": self.arguments, "output": lines[-LAST_LINES:]}


def show(name: str, value: Any, goal: str = "") -> None:
    """Report a figure from within a step. It is kept even if the step fails afterwards."""
    rounded = float(f"{value:.4g}") if isinstance(value, float) else value
    print(FIGURE + json.dumps({"name": name, "value": rounded} | ({"goal": goal} if goal else {})), flush=True)


def without_secrets(text: str) -> str:
    """Hide the values of secret environment variables, passwords in URLs, and the user's home folder."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, f"<{name}>")
    text = re.sub(r"://[^/\s]+@", "://<credentials>@", text)
    home = os.path.expanduser("~")
    return text.replace(f"{home}/", "~/") if len(home) > 1 else text


class _Process:
    """A running step. It leads a process group, so that its compilers can be stopped with it."""

    def __init__(self, step: Step, time_limit: float, threads: int) -> None:
        self.step, self._time_limit, self._started = step, time_limit, time.monotonic()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env={"OMP_NUM_THREADS": str(threads)} | os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self._aborted_at: float | None = None
        step.result = "running"

    def has_ended(self) -> bool:
        """Return whether the step is over. Past its limit, it is first asked to print where it is, and then killed."""
        now = time.monotonic()
        if self._process.poll() is not None:
            return True
        if self._aborted_at is None and now > self._started + self._time_limit:
            self._aborted_at = now
            self._process.send_signal(signal.SIGABRT)
        return self._aborted_at is not None and now > self._aborted_at + 1

    def finish(self) -> None:
        """Stop whatever is left of the step, and record its result."""
        step, status = self.step, self._process.poll()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver does not end
            self._process.wait(0.5)
        with self._log:
            self._log.seek(0)
            step.output = without_secrets(self._log.read().decode(errors="replace"))
        step.seconds = time.monotonic() - self._started
        step.figures = [json.loads(figure) for figure in re.findall(f"^{FIGURE}({{.*}})$", step.output, re.MULTILINE)]
        if self._aborted_at is not None:
            step.result = f"timed out after {self._time_limit:.0f} s"
        elif status is None:
            step.result = "interrupted"
        elif status < 0:
            hint = ", perhaps for lack of host memory" if status == -signal.SIGKILL else ""
            step.result = f"crashed ({signal.strsignal(-status)}{hint})"
        elif status:
            step.result = "out of memory" if OUT_OF_MEMORY.search(step.output) else "failed"
        else:
            step.result = "passed"


def arguments(doc: str | None, report: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default=report, help="the file to write (default: %(default)s)")
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT, help="in seconds (default: %(default)s)")
    parser.add_argument("--only", metavar="TEXT", default="", help="run only the steps whose names contain this")
    parser.add_argument("--tiny", action="store_true", help="use toy sizes, to show on any device that the steps run")
    return parser


class Run:
    """Runs groups of steps within one time limit, and writes the report again whenever a step starts or ends."""

    def __init__(self, command: str, args: argparse.Namespace) -> None:
        self.steps: list[Step] = []
        self._path, self._only, self._tiny = args.report, args.only, args.tiny
        self._started, self._time_limit = time.monotonic(), args.time_limit
        self._stretch = max(1.0, args.time_limit / TIME_LIMIT)  # a longer run gives each step longer too
        self.cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._header = {"command": command, "tiny": args.tiny, "versions": _versions(), "cores": self.cores}
        self._machine: dict[str, Any] = {}
        self._has_selected = not args.only
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._write()
        except OSError as error:
            sys.exit(f"error: cannot write {self._path} ({error.strerror}). Choose another file with --report.")

    def describe_machine(self) -> None:
        """Record the card, and end the run if there is none."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        step = Step("machine", ["-c", DESCRIBE_CARD, *["--tiny"] * self._tiny], 60)
        self.run([step])
        self._machine = {figure["name"]: figure["value"] for figure in step.figures}
        if step.result != "passed":
            sys.exit(self.finish())

    def workers(self, gib_each: float) -> int:
        """Return how many steps may run at once if each takes that much of the card's memory, and of the host's."""
        host_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
        return max(1, min(self.cores, int(min(self._machine.get("free GiB", host_gib), host_gib) / gib_each)))

    def selected(self, steps: Sequence[Step]) -> list[Step]:
        chosen = [step for step in steps if self._only in step.name]
        self._has_selected |= bool(chosen)
        return chosen

    def run(self, steps: Sequence[Step], workers: int = 1, reserve: float = 0.0) -> None:
        """Run the steps in order, that many at once. `reserve` is the share of the time limit to leave for later."""
        self.steps += steps
        waiting, running = deque(steps), list[_Process]()
        deadline = self._started + self._time_limit * (1 - reserve)
        try:
            while waiting or running:
                while waiting and len(running) < workers:
                    step, left = waiting.popleft(), deadline - time.monotonic()
                    later_turns = len(waiting) / workers
                    share = max(left - RESERVED_SECONDS * later_turns, left / (later_turns + 1))
                    if left > 1:
                        time_limit = min(step.time_limit * self._stretch, share)
                        running.append(_Process(step, time_limit, max(1, self.cores // workers)))
                    else:
                        step.result = "not run, for lack of time"
                    self._write()
                time.sleep(0.02)
                for process in [process for process in running if process.has_ended()]:
                    running.remove(process)
                    process.finish()
                    self._write()
                    _print(process.step)
        except KeyboardInterrupt:
            for process in running:
                process.finish()
            sys.exit(self.finish())

    def finish(self) -> int:
        """Print the summary, and return the exit status."""
        self._write()
        print(", ".join(f"{count} {result}" for result, count in self._summary().items()), end=". ")
        print(f"The report is in {self._path}. Attach it to a bug report.")
        if not self._has_selected:
            print(f"error: no step has run whose name contains {self._only!r}. A full run's report has all the names.")
        if any(step.result.startswith(("timed out", "not run,")) for step in self.steps):
            print("Compiled kernels are cached, so a second run is faster. ARGS='--time-limit 1800' allows more time.")
        return int(any(step.result != "passed" for step in self.steps) or not self._has_selected)

    def _summary(self) -> Counter[str]:
        return Counter(re.split(r" \(| after|,", step.result)[0] for step in self.steps)

    def _write(self) -> None:
        progress = {"machine": self._machine, "seconds": round(time.monotonic() - self._started)}
        steps = {"summary": self._summary(), "steps": [step.for_report() for step in self.steps]}
        partial = self._path.with_name(f".{self._path.name}.partial")
        partial.write_text(json.dumps(self._header | progress | steps, indent=1) + "\n")
        partial.replace(self._path)


def _print(step: Step) -> None:
    entry = step.for_report()
    print(f"{step.name}: {step.result} ({step.seconds:.0f} s)")
    for figure in step.figures:
        print(f"    {figure['name']:<70}{figure['value']!s:>10}  {figure.get('goal', '')}".rstrip())
    for line in entry["warnings"] + (entry["output"][-3:] if step.result != "passed" else []):
        print(f"    {line}")
    sys.stdout.flush()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        describe = ["git", "describe", "--always", "--dirty"]
        versions["drafthead"] = (
            subprocess.check_output(describe, cwd=ROOT, stderr=subprocess.DEVNULL, timeout=5).decode().strip()
        )
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
