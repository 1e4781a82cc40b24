"""Starts serve-head on loopback and reads its metrics. The tests use this too."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    def metrics(self, key: str = "none") -> dict[str, float]:
        """Return each metric by name, summed over their labels."""
        text = httpx.get(f"{self.url}/metrics", headers={"authorization": f"Bearer {key}"}).raise_for_status().text
        totals: dict[str, float] = {}
        for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
            name = sample.name.removeprefix("vllm:")
            totals[name] = totals.get(name, 0) + sample.value
        return totals


def burst(port: int, prompts: list[list[int]], max_tokens: int) -> int:
    """Stream a greedy reply to every prompt at once, and count their tokens."""

    async def stream(prompt: list[int]) -> int:
        """Use a bare socket, which takes little of the CPU that the client shares with the server."""
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = {"prompt": prompt, "temperature": 0, "max_tokens": max_tokens}
        content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
        headers = f"Content-Type: application/json\r\nContent-Length: {len(content)}"
        writer.write(f"POST /v1/completions HTTP/1.0\r\n{headers}\r\n\r\n{content}".encode())
        events = (await reader.read()).split(b"data: ")
        writer.close()
        return json.loads(events[-2].splitlines()[0])["usage"]["completion_tokens"]

    async def everyone() -> int:
        return sum(await asyncio.gather(*map(stream, prompts)))

    return asyncio.run(everyone())


def wait_until(condition: Callable[[], object], seconds: float = 180) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never held")
        time.sleep(0.02)


@contextlib.contextmanager
def running_server(*arguments: object, prelude: str | None = None) -> Iterator[Server]:
    """Run serve-head on a free port. `prelude` is Python code to run in the server's process first."""
    command = [str(Path(sys.executable).with_name("serve-head"))]
    if prelude is not None:
        command = [sys.executable, "-c", f"{prelude}\nfrom drafthead.serve.http.cli import main\nmain()"]
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        process = subprocess.Popen([*command, *map(str, arguments), "--port", "0"], stderr=file)
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
            if not (found := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                raise RuntimeError(log.read_text())
            yield Server(found[0], process, log)
        finally:
            process.kill()
            process.wait()
