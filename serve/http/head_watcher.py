"""--watch: swapping in a head when its folder changes.

It polls, because file system events do not reach across network mounts or follow a link that is repointed.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...base.errors import UserError, first_line

logger = logging.getLogger(__name__)
POLL_SECONDS = 1.0
_HEAD_SUFFIXES = (".json", ".safetensors", ".bin", ".pt")
FolderState = dict[Path, tuple[int, ...]]


class HeadWatcher:
    def __init__(self, head: str | None) -> None:
        """Make it before the head first loads, so that a change during start-up is not missed."""
        if head is None or not Path(head).expanduser().is_dir():
            raise UserError("--watch needs a head in a folder. Name one, such as runs/demo/head.")
        self._folder = Path(head).expanduser()
        self._tried = self._seen = self._state()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, load_head: Callable[[Path], None]) -> None:
        def watch() -> None:
            while not self._stopping.wait(POLL_SECONDS):
                self.poll(load_head)

        self._thread = threading.Thread(target=watch, name="head watcher", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for a swap that has begun."""
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()

    def poll(self, load_head: Callable[[Path], None]) -> None:
        """Try the folder once it is as at the last poll, and not as at the last try."""
        previous, self._seen = self._seen, self._state()
        if self._seen != previous or self._seen == self._tried:
            return
        self._tried = self._seen
        try:
            # A thread that has used torch keeps an OpenMP pool for as long as it lives, which slows the engine's.
            with ThreadPoolExecutor(1) as short_lived:
                short_lived.submit(load_head, self._folder.absolute()).result()
        except Exception as error:  # whatever is wrong with the new head, the server goes on
            logger.warning("warning: %s changed, but the old head stays: %s", self._folder, first_line(error))
        else:
            logger.info("Now drafting with the new head in %s.", self._folder)

    def _state(self) -> FolderState:
        """Hidden files are left out, since rsync and train-head write to those first. Empty if it cannot be read."""
        try:
            files = [file for file in self._folder.iterdir() if file.suffix in _HEAD_SUFFIXES]
            stats = {file.resolve(): file.stat() for file in files if not file.name.startswith(".")}
        except OSError:
            return {}
        # cp -p and rsync -a keep a file's old mtime, but not its ctime.
        return {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()}
