"""The watcher behind --watch, which loads a head again when its folder changes, and has the new head judged.

It polls, because file system events do not cross network mounts and do not follow a symbolic link to a new folder.
"""

from __future__ import annotations

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from ...base.errors import UserError, first_line
from ..options import EngineOptions

if TYPE_CHECKING:
    from .rollback import HeadSwitch

logger = logging.getLogger(__name__)
POLL_SECONDS = 1.0
_HEAD_SUFFIXES = (".json", ".safetensors", ".bin", ".pt")
FolderState = dict[Path, tuple[int, ...]]


class HeadWatcher:
    def __init__(self, head: str | None, options: EngineOptions) -> None:
        """Create the watcher before the head first loads, so that it notices a change during start-up."""
        if head is None or not Path(head).expanduser().is_dir():
            raise UserError("--watch needs a head in a folder on this machine. Name one, such as runs/demo/head.")
        self._folder, self._options = Path(head).expanduser(), options
        self._seen = self._state()
        self._tried: FolderState | None = self._seen
        self.is_asked_to_go_back = False  # A signal handler sets this, and the next poll acts on it.
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, switch: HeadSwitch) -> None:
        def watch() -> None:
            while not self._stopping.wait(POLL_SECONDS):
                # A thread that has used torch keeps an OpenMP pool for as long as it lives, which slows the engine's.
                with ThreadPoolExecutor(1) as short_lived:
                    if error := short_lived.submit(self.poll, switch).exception():
                        logger.error("error: the head could not be changed", exc_info=error)

        self._thread = threading.Thread(target=watch, name="head watcher", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop polling. If a head is being loaded, wait until that is done."""
        self._stopping.set()
        if self._thread is not None:
            self._thread.join()

    def poll(self, switch: HeadSwitch) -> None:
        """Roll back if that is due. Then load the head if its files have stopped changing and have not been tried."""
        if self.is_asked_to_go_back:
            self.is_asked_to_go_back = False
            switch.go_back()
        switch.review()
        previous, self._seen = self._seen, self._state()
        if self._seen == previous and self._seen != self._tried:
            self._tried = self._seen
            self._try_head(switch)

    def _try_head(self, switch: HeadSwitch) -> None:
        """Read the head while the engine goes on decoding, and swap it in.

        If its files changed meanwhile, what was read may be a mix of two heads. It is dropped, and so is any error,
        because a later poll will try the new files.
        """
        from ...heads.formats.checkpoint import load_head

        try:
            head = load_head(self._folder.absolute(), taps=self._options.taps, rope_theta=self._options.rope_theta)
            if self._state() == self._tried:
                switch.swap_in(head, str(self._folder))
                return
        except BaseException as error:  # The server keeps running. A panic in a Rust library is not an Exception.
            if self._state() == self._tried:
                message = "warning: %s changed, but the new head did not load, so the old head stays: %s"
                logger.warning(message, self._folder, first_line(error))
                return
        self._tried = None

    def _state(self) -> FolderState:
        """Return the identity, size and times of each of the head's files, or nothing if the folder cannot be read.

        Hidden files are left out, because rsync and train-head write to those first and rename them when they are done.
        """
        try:
            files = [file for file in self._folder.iterdir() if file.suffix in _HEAD_SUFFIXES]
            stats = {file.resolve(): file.stat() for file in files if not file.name.startswith(".")}
        except (OSError, RuntimeError):  # A loop of symbolic links is a RuntimeError.
            return {}
        # cp -p and rsync -a keep a file's old mtime, but not its ctime.
        return {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()}
