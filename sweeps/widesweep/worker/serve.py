"""The main program of a process that computes points. child.py is the other end of its pipes."""

import os
import pickle
import queue
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from typing import IO, Any

from widesweep.worker.messages import END_OF_JOB, Pace, Run

STOP = "stop"
ENDED = 128 + signal.SIGTERM
"""The exit code after being told to end, which is no point's fault."""
_OTHER_ENDS = ("SIGUSR1", "SIGUSR2", "SIGXCPU")  # a batch system's warnings, and a CPU limit
ENDING_SIGNALS = END_OF_JOB + [getattr(signal, n) for n in _OTHER_ENDS if hasattr(signal, n)]


def send(pipe: IO[bytes], message: bytes) -> None:
    with suppress(OSError):  # the other end has died, which the reader of its pipe notices
        pipe.write(message)
        pipe.flush()


def serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    """At a signal, or when the parent dies, the point saves a checkpoint and the process ends."""
    batches: queue.SimpleQueue[tuple[Run, bytes, str, threading.Event] | None] = queue.SimpleQueue()
    ends: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an event, safe in a signal handler
    is_ending, pace, warned = False, Pace(), []

    def end(*signal_and_frame: Any) -> None:
        nonlocal is_ending
        is_ending = True
        batches.put(None)
        ends.put(None)

    def listen() -> None:
        stop = threading.Event()
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                if (request := pickle.load(requests)) == STOP:
                    stop.set()
                else:
                    run, batch, device = request
                    batches.put((run, batch, device, stop := threading.Event()))
        end()

    def leave_in_time() -> None:
        ends.get()
        time.sleep(pace.stop_seconds)  # a method that never pauses must not outlive its job
        os._exit(ENDED)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the run decides what Ctrl-C means
    for number in ENDING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, end)
    for duty in (listen, leave_in_time):
        threading.Thread(target=duty, daemon=True).start()

    from widesweep.worker.batch import compute_batch

    warnings.showwarning = lambda message, *where: warned.append(str(message))
    while request := batches.get():
        run, batch, device, stop = request
        pace = run.pace
        report = compute_batch(
            run,
            batch,
            device,
            lambda: is_ending or stop.is_set(),  # noqa: B023
            lambda sign: send(answers, sign),
        )
        report.warnings, warned[:] = list(dict.fromkeys(warned)), []
        sys.stdout.flush()
        send(answers, pickle.dumps(report))
    os._exit(ENDED)


if __name__ == "__main__":
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a method prints must not get into the answers
    serve(*pipes)
