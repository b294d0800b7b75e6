"""Compute batches in a child process, and watch over it.

Whatever a point does then, its worker stays alive and responsive: the point may crash, hold the
GIL for an hour or fill its memory. And if the worker dies, the point still saves a checkpoint.
It takes `subprocess`, because a Dask worker is a daemon and may not use `multiprocessing`.
"""

import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from widesweep.limits import format_bytes
from widesweep.worker import serve
from widesweep.worker.messages import (
    CLOCK_STARTS,
    CLOCK_STOPS,
    POINT_STARTS,
    BatchReport,
    Interruption,
    Run,
)

_SIGNS = POINT_STARTS + CLOCK_STOPS + CLOCK_STARTS
POLL_SECONDS = 0.1
_GATHER_SECONDS = 0.01  # so that points of microseconds do not each wake the reader
_PAUSE_SECONDS = 5.0  # methods pause every second or so
_FROZEN = (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def _environment() -> dict[str, str]:
    path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    return {"PYTHONHASHSEED": "0", **os.environ, **dict.fromkeys(_THREADS, "1"), "PYTHONPATH": path}


def launch() -> Any:
    command = [sys.executable, "-P", "-m", serve.__name__]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=_environment())


class Child:
    def __init__(self, device: str) -> None:
        self.device, self._environment = device, _environment()
        self._process = launch()
        self._watched = psutil.Process(self._process.pid)
        self._reports: queue.SimpleQueue[BatchReport | None] = queue.SimpleQueue()
        self._points, self._since, self._cpu_seconds = 0, 0.0, 0.0
        self.size = 0.0
        """Its bytes of memory at the last look."""
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return self._process.poll() is None and self._environment == _environment()

    def end(self) -> None:
        self._process.kill()
        self.size = 0.0
        with suppress(subprocess.TimeoutExpired):  # it may hang in a file system
            self._process.wait(1)
        with suppress(OSError):
            self._process.stdin.close()

    def compute(
        self, run: Run, batch: bytes, should_stop: Callable[[], bool], must_end: Callable[[], bool]
    ) -> BatchReport:
        """`must_end` tells whether it takes too much memory."""
        self._points, stop_at, frozen = 0, None, 0.0
        # Past its limit, a point that has checkpoints stops by itself at its next pause.
        grace = min(max(run.point_limit, _PAUSE_SECONDS), run.pace.stop_seconds)
        # From a thread, since a child that is frozen, or still starting, takes nothing in.
        sender = threading.Thread(target=self._send, args=[(run, batch, self.device)], daemon=True)
        sender.start()
        while True:
            with suppress(queue.Empty):
                report = self._reports.get(timeout=POLL_SECONDS)
                self._look()
                return report or BatchReport(interruption=self._death())
            now, is_frozen = time.monotonic(), self._look()
            frozen = frozen + POLL_SECONDS if is_frozen else 0.0
            if stop_at is None and not is_frozen and not sender.is_alive() and should_stop():
                stop_at = now
                self._send(serve.STOP)
            if must_end():
                size = format_bytes(self.size)
                reason = f"Out of memory at {size}, which its worker lacks. Use larger workers."
                interruption = self._blame("crash", reason)
            elif self._points and now - self._since > run.point_limit + grace:
                interruption = Interruption("limit", "", self._points - 1)
            elif frozen > run.pace.silent_seconds:
                interruption = Interruption(
                    "machine", "its process is suspended, or hangs in a file system"
                )
            elif stop_at is not None and now - stop_at > run.pace.stop_seconds:
                interruption = None
            else:
                continue
            self.end()
            return BatchReport(interruption=interruption)

    def _send(self, request: object) -> None:
        with suppress(ValueError):  # the pipe has been closed
            serve.send(self._process.stdin, pickle.dumps(request))

    def _read(self) -> None:
        with self._process.stdout as pipe, suppress(Exception):  # a dying process may leave rubbish
            while waiting := pipe.peek():
                if count := len(waiting) - len(waiting.lstrip(_SIGNS)):
                    signs = pipe.read(count)
                    self._since = math.inf if signs.endswith(CLOCK_STOPS) else time.monotonic()
                    self._points += signs.count(POINT_STARTS)
                    time.sleep(_GATHER_SECONDS)
                else:
                    self._reports.put(pickle.load(pipe))
        self._reports.put(None)

    def _look(self) -> bool:
        """Note its size, and tell whether it is held up by something other than its own code."""
        with suppress(psutil.Error), self._watched.oneshot():
            self.size = self._watched.memory_info().rss
            before, self._cpu_seconds = self._cpu_seconds, sum(self._watched.cpu_times()[:2])
            return self._cpu_seconds == before and self._watched.status() in _FROZEN
        return False

    def _death(self) -> Interruption | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.end()
        code = self._process.returncode
        if code is None or code == serve.ENDED or -code in (*serve.ENDING_SIGNALS, signal.SIGINT):
            return None
        if code >= 0:
            return self._blame("crash", f"The point's process exited with code {code}.")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        reason = f"The point's process was killed by {name}."
        if name == "SIGKILL":
            return self._blame("killed", f"{reason} That usually means that it ran out of memory.")
        return self._blame("crash", reason)

    def _blame(self, kind: Any, reason: str) -> Interruption:
        if self._points:
            return Interruption(kind, reason, self._points - 1)
        return Interruption("machine", f"its process ended before any point had begun. {reason}")
