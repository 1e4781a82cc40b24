"""Runs the shell and Python examples of a documentation page, as a reader would, in a folder of tiny models.

The folder has a tiny model under each name that the docs use, so the examples need no download. Only two things are
changed in an example: runs are made to fit those models and to be short, and servers listen on a free port.
"""

import importlib.metadata
import multiprocessing
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from dataclasses import dataclass

import httpx
from paths import ROOT
from servers import wait_until

COMMANDS = ("train-head", "serve-head", "eval-head", "export-head")
SHORT_REPLIES = ["data.max_new_tokens=16", "data.self_prompt_tokens=8", "eval.max_tokens=8"]
FEW_STEPS = ["--num-samples", "16", "--max-steps", "2", "eval.num_prompts=1"]

# Every example gets a process of its own. They are forked from one that has done the slow imports.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([
    "drafthead.train.run", "drafthead.serve.http.app", "drafthead.serve.evaluation.run", "datasets", "accelerate",
    "wandb", "openai", "pytest", "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
])  # fmt: skip


@dataclass(frozen=True)
class Example:
    language: str  # "sh" for one command, or "python" for one program
    text: str


def examples_in(markdown):
    examples = []
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", markdown, re.S | re.M):
        if language == "python":
            examples.append(Example(language, block))
            continue
        for line in block.replace("\\\n", "").splitlines():
            words = [word.removeprefix(".venv/bin/") for word in shlex.split(line, comments=True) if word != "&"]
            examples.append(Example(language, shlex.join(words)))
    return examples


def shortened(words):
    """Return a version of the command that ends within seconds."""
    if words[0] == "eval-head":
        return [*words, "--max-tokens", "16"]
    if words[0] != "train-head":
        return words
    if "demo-dflash" in words:  # This recipe names layers and attention heads that only the real target has.
        words = [*words, "head.taps=[0,1,2]", "head.num_kv_heads=3"]
    if "--time" in words:
        budget = words.index("--time") + 1
        return [*words[:budget], "3s", *words[budget + 1 :], *SHORT_REPLIES]
    return [*words, *SHORT_REPLIES, *([] if "--max-steps" in words else FEW_STEPS)]


class Reader:
    """Follows one page from top to bottom. A server stays up until the page starts another one, or ends."""

    def __init__(self, folder):
        self.folder, self.server = folder, None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = str(listener.getsockname()[1])

    def run(self, example):
        text = example.text.replace("127.0.0.1:8000", f"127.0.0.1:{self.port}")
        if example.language == "python":
            (self.folder / "example.py").write_text(text)
            return self._finish(["example.py"])
        words = shlex.split(text)
        if words[0] == "serve-head":
            return self._serve(words)
        if words[0] in COMMANDS:
            return self._finish(shortened(words))
        if words[:2] == ["python", "benchmarks/traffic.py"]:
            return self._finish([str(ROOT / words[1]), *words[2:], "--port", self.port, "--max-tokens", "16"])
        assert words[0] in ("cp", "curl"), f"nothing runs this example: {text}"
        subprocess.run([*words, *(["--fail"] if words[0] == "curl" else [])], cwd=self.folder, check=True)

    def close(self):
        if self.server:
            self.server.kill()
            self.server.join()

    def _start(self, words):
        log = self.folder / f"{os.path.basename(words[0])}.log"
        process = processes.Process(target=_run_program, args=(words, self.folder, log))
        process.start()
        return process, log

    def _finish(self, words):
        process, log = self._start(words)
        process.join()
        assert process.exitcode == 0, f"{shlex.join(words)}\n{log.read_text()[-3000:]}"

    def _serve(self, words):
        self.close()
        self.server, log = self._start([*words, "--port", self.port])
        wait_until(lambda: not self.server.is_alive() or self._is_healthy())
        assert self.server.is_alive(), f"{shlex.join(words)}\n{log.read_text()[-3000:]}"
        request = {"prompt": "a", "max_tokens": 4}
        httpx.post(f"http://127.0.0.1:{self.port}/v1/completions", json=request, timeout=60).raise_for_status()

    def _is_healthy(self):
        try:
            return httpx.get(f"http://127.0.0.1:{self.port}/health", verify=False).is_success
        except httpx.TransportError:
            return False


def _run_program(words, folder, log):
    os.chdir(folder)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = words
    if words[0] in COMMANDS:
        importlib.metadata.entry_points(group="console_scripts")[words[0]].load()()
    else:
        runpy.run_path(words[0], run_name="__main__")
