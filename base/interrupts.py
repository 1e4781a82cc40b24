"""Makes Ctrl-C, SIGTERM and SIGUSR1 end a command promptly, without a traceback, and with a word on how to go on.

Raising `KeyboardInterrupt` is not enough. Python raises it only once a call into C returns, a library may swallow it or
turn it into another error, and Python waits for its threads before it exits. So a watchdog thread ends the process if
the command has not done so within a few seconds. That loses nothing, because every file is written atomically.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# Schedulers send SIGUSR1 as a warning before a job must end. Windows lacks it, and must get as far as being refused.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *([signal.SIGUSR1] if hasattr(signal, "SIGUSR1") else []))
GRACE_SECONDS = 3.0  # A command has this long to stop by itself, for example to close its W&B run.
POLL_SECONDS = 0.1
EXIT_STATUS = 130


class InterruptibleCommand:
    """Runs a command in the main thread. `message()` says how to go on, and the command may replace it."""

    def __init__(self, message: Callable[[], str]) -> None:
        self.message = message
        self._is_stopping = False
        self._reported = threading.Lock()  # Whichever thread takes it prints the message.

    def run(self, command: Callable[[], int]) -> int:
        """Return the command's exit status. After a signal, the process ends within seconds in any case."""
        try:
            with self._watching():
                return command()
        except BaseException:
            if not self._is_stopping:
                raise
            self._report()
            return EXIT_STATUS

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        previous_pipe = signal.set_wakeup_fd(writer)  # A signal's number is written there at once, even during a call.
        previous = {number: signal.signal(number, self._stop) for number in STOP_SIGNALS}
        threading.Thread(target=self._watch, args=[reader], name="Ctrl-C watchdog", daemon=True).start()
        try:
            yield
        except KeyboardInterrupt:  # It may come from `DeferredStop`, which handles the signals itself.
            self._is_stopping = True
            raise
        finally:
            if not self._is_stopping:
                for number, handler in previous.items():
                    signal.signal(number, handler)
                signal.set_wakeup_fd(previous_pipe)
                os.close(writer)  # This ends the watchdog.
                atexit.register(signal.signal, signal.SIGINT, signal.SIG_DFL)  # An exit handler would print the error.

    def _stop(self, *_: Any) -> None:
        if not self._is_stopping:  # A launcher passes the terminal's signal on, so it often comes twice.
            self._is_stopping = True
            sys.unraisablehook = lambda _: None  # If a finalizer is running, Python prints the error and goes on.
            raise KeyboardInterrupt

    def _watch(self, reader: int) -> None:
        while (number := os.read(reader, 1)) and number[0] not in STOP_SIGNALS:
            pass
        if not number:
            os.close(reader)  # After a signal it stays open, or Python would report a broken pipe at the next one.
            return
        waited = 0.0
        while waited < GRACE_SECONDS:
            time.sleep(POLL_SECONDS)
            if signal.getsignal(signal.SIGINT) == self._stop:  # Otherwise `DeferredStop` is saving some work.
                waited += POLL_SECONDS
        self._report()
        os._exit(EXIT_STATUS)

    def _report(self) -> None:
        if self._reported.acquire(blocking=False):
            with contextlib.suppress(OSError, ValueError):  # Ctrl-C also ends a pipe's reader, such as tee.
                print("\n" * sys.stderr.isatty() + self.message(), file=sys.stderr, flush=True)
                sys.stdout.flush()


def stop_with_parent() -> None:
    """Send this process SIGTERM once its parent has gone.

    By default torchrun dies of SIGUSR1 without passing it on, and its ranks would then train on unwatched.
    """
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="launcher watchdog", daemon=True).start()


class DeferredStop:
    """Within its `with` block, a signal only sets `is_requested`, so that work can be saved before the run stops."""

    def __init__(self) -> None:
        self.is_requested = self._is_allowed = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> DeferredStop:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._request) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _request(self, *_: Any) -> None:
        self.is_requested = True
        if self._is_allowed:
            self._is_allowed = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Let a signal raise `KeyboardInterrupt` at once, for work that can be dropped and done again."""
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False
