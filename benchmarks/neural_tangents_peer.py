"""Times neural-tangents, which needs an environment of its own; `kernels.py` drives it.

Each line of input names an activation and a kernel. The answer is the CPU time and one entry.
"""

import functools
import sys
import time

import jax
import numpy as np
from neural_tangents import stax

jax.config.update("jax_enable_x64", True)


@functools.cache
def kernel_function(activation, kind):
    hidden = [stax.Dense(1), {"relu": stax.Relu, "erf": stax.Erf}[activation]()]
    kernel = stax.serial(*hidden * 3, stax.Dense(1))[2]
    return jax.jit(lambda X: kernel(X, None, kind))


if __name__ == "__main__":
    inputs = jax.numpy.asarray(np.load(sys.argv[1]))
    for line in sys.stdin:
        start = time.process_time()
        matrix = kernel_function(*line.split())(inputs).block_until_ready()
        print(time.process_time() - start, float(matrix[5, 3]), flush=True)
