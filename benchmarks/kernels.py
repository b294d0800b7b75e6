"""NNGP and NTK matrices at depth 3, P = 2000 and d = 100 in float64, beside neural-tangents."""

import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import widesweep as ws
from timing import Row

PEER_PYTHON = "NEURAL_TANGENTS_PYTHON"


def _compare(peer, X, activation, kind):
    ours, theirs = [], []
    for _ in range(6):  # the first round compiles
        print(activation, kind, file=peer.stdin, flush=True)
        seconds, entry = map(float, peer.stdout.readline().split())
        theirs.append(seconds)
        start = time.process_time()
        matrix = ws.kernel(kind, X, activation=activation, depth=3)
        ours.append(time.process_time() - start)
        np.testing.assert_allclose(matrix[5, 3], entry, rtol=1e-9)
    name, ours, theirs = f"{kind.upper()}, {activation}, depth 3, P = 2000", min(ours), min(theirs)
    return Row(name, ours * 1e3, "neural-tangents", theirs * 1e3, "ms", theirs / ours, "≥ 4")


def measure() -> list[Row]:
    if PEER_PYTHON not in os.environ:
        raise ImportError(f"set {PEER_PYTHON} to a Python that has neural-tangents")
    X = np.random.default_rng(0).standard_normal((2000, 100))
    with tempfile.TemporaryDirectory() as folder:
        np.save(inputs := Path(folder) / "X.npy", X)
        script = Path(__file__).with_name("neural_tangents_peer.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}
        with subprocess.Popen(
            [os.environ[PEER_PYTHON], script, inputs], env=quiet, **pipes
        ) as peer:
            cases = itertools.product(("relu", "erf"), ("nngp", "ntk"))
            return [_compare(peer, X, *case) for case in cases]
