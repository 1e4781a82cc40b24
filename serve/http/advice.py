"""What to tell the operator of a head that does poorly on this server's traffic."""

from __future__ import annotations

import shlex
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class RefreshAdvice:
    target: str
    head: str
    records: str | None = None
    is_watched: bool = False
    quantization: str | None = None
    trust_remote_code: bool = False

    def __str__(self) -> str:
        output = time.strftime("runs/refreshed-%Y%m%d-%H%M%S")  # train-head refuses a folder that holds a run
        records = self.records or "records"
        words = ["train-head", "--target", self.target, "--data", records, "--time", "10m", "--output", output]
        words += [f"head.init_from={self.head}"]
        words += [f"quantization={self.quantization}"] if self.quantization else []
        words += ["trust_remote_code=true"] if self.trust_remote_code else []
        command = shlex.join(words)
        if self.is_watched:
            command += " && " + shlex.join(["cp", "-R", f"{output}/head/.", self.head])
        first = "Train it on this traffic" if self.records else "Serve with --record records for a while, then train it"
        then = "" if self.is_watched else f", and serve {output}/head"
        return f"{first}{then}:\n  {command}"
