"""Runs llama_cpp_peer.py on the target's own GGUF file, once with flash attention and once without."""

from __future__ import annotations

import contextlib
import functools
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from drafthead.base.models.gguf.source import GgufSource
from drafthead.base.models.source import ModelSource

Peer = Callable[..., dict[str, Any]]


def _ask(process: subprocess.Popen[str], **request: Any) -> dict[str, Any]:
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


@contextlib.contextmanager
def llama_cpp_peers(python: str | None, source: ModelSource, context: int) -> Iterator[dict[str, Peer]]:
    """Yield a function that sends a request to each llama.cpp process, by name. Without `python` there are none."""
    if python and not isinstance(source, GgufSource):
        raise SystemExit("error: both sides must run the same file. Give a GGUF file with --target.")
    peers = {}
    with contextlib.ExitStack() as stack:
        for flash in (0, 1) if python else ():
            script, threads = Path(__file__).with_name("llama_cpp_peer.py"), torch.get_num_threads()
            command = map(str, (python, script, source.file.path, threads, flash, context))
            process = subprocess.Popen(list(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            features = stack.enter_context(process).stdout.readline()
            print(features if flash else "", end="")
            peers["llama.cpp, flash" if flash else "llama.cpp"] = functools.partial(_ask, process)
        yield peers
