"""The watcher behind --watch, which loads a head again when its folder changes.

It polls, because file system events do not cross network mounts and do not follow a symbolic link to a new folder.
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
        """Create the watcher before the head first loads, so that it notices a change during start-up."""
        if head is None or not Path(head).expanduser().is_dir():
            raise UserError("--watch needs a head in a folder on this machine. Name one, such as runs/demo/head.")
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
        """Stop polling. If a head is being loaded, wait until that is done."""
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()

    def poll(self, load_head: Callable[[Path], None]) -> None:
        """Load the head if its files have stopped changing and have not been tried yet."""
        previous, self._seen = self._seen, self._state()
        if self._seen != previous or self._seen == self._tried:
            return
        self._tried = self._seen
        try:
            # A thread that has used torch keeps an OpenMP pool for as long as it lives, which slows the engine's.
            with ThreadPoolExecutor(1) as short_lived:
                short_lived.submit(load_head, self._folder.absolute()).result()
        except Exception as error:  # The server keeps running, whatever is wrong with the new head.
            cause = first_line(error)
            logger.warning(
                "warning: %s changed, but the new head did not load, so the old head stays: %s", self._folder, cause
            )
        else:
            logger.info("Now drafting with the new head in %s.", self._folder)

    def _state(self) -> FolderState:
        """Return the identity, size and times of each of the head's files, or nothing if the folder cannot be read.

        Hidden files are left out, because rsync and train-head write to those first and rename them when they are done.
        """
        try:
            files = [file for file in self._folder.iterdir() if file.suffix in _HEAD_SUFFIXES]
            stats = {file.resolve(): file.stat() for file in files if not file.name.startswith(".")}
        except OSError:
            return {}
        # cp -p and rsync -a keep a file's old mtime, but not its ctime.
        return {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()}
