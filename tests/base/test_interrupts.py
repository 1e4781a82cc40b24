"""Ctrl-C ends a command however it is busy. Each case runs in a process of its own, which does not import torch."""

import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, os, signal, sys, threading, time
from drafthead.base import interrupts

def press():
    os.kill(os.getpid(), signal.SIGINT)

def in_c():
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    threading.Timer(0.1, press).start()
    libc.pthread_mutex_init(mutex, None), libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)

def with_a_thread():
    threading.Thread(target=time.sleep, args=[600]).start()
    press()

def turned_into_another_error():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError from None

def in_a_finalizer():
    type("Finalized", (), {"__del__": lambda _: press()})()
    time.sleep(600)

def while_saving():
    with interrupts.DeferredStop():
        press()
        time.sleep(0.5)
        print("saved")
    raise KeyboardInterrupt

interrupts.GRACE_SECONDS = 0.1
sys.exit(interrupts.InterruptibleCommand(lambda: "how to go on").run(globals()[sys.argv[1]]))
"""


@pytest.mark.parametrize(
    "case", ["in_c", "with_a_thread", "turned_into_another_error", "in_a_finalizer", "while_saving"]
)
def test_the_command_ends_with_only_its_message(case):
    result = subprocess.run([sys.executable, "-c", SCRIPT, case], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (130, "how to go on\n")
    assert result.stdout == ("saved\n" if case == "while_saving" else "")
