"""Ctrl-C ends a command however it is busy. Each case runs in a process of its own, which does not import torch."""

import signal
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

def warned():
    os.kill(os.getpid(), signal.SIGUSR1)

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
        press()  # Slurm signals a rank, and its launcher then passes the signal on as well.
        print("saved")
    raise KeyboardInterrupt

interrupts.GRACE_SECONDS = 0.1
sys.exit(interrupts.InterruptibleCommand(lambda: "how to go on").run(globals()[sys.argv[1]]))
"""


@pytest.mark.parametrize(
    "case", ["in_c", "warned", "with_a_thread", "turned_into_another_error", "in_a_finalizer", "while_saving"]
)
def test_the_command_ends_with_only_its_message(case):
    result = subprocess.run([sys.executable, "-c", SCRIPT, case], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (130, "how to go on\n")
    assert result.stdout == ("saved\n" if case == "while_saving" else "")


def test_a_rank_stops_when_its_launcher_dies():
    rank = (
        "import time; from drafthead.base import interrupts as i\n"
        "def work(): i.stop_with_parent(); print(flush=True); time.sleep(30)\n"
        "i.InterruptibleCommand(lambda: 'how to go on').run(work)"
    )
    command = ["sh", "-c", '"$0" -c "$1" & wait', sys.executable, rank]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.stderr.read() == "how to go on\n"
