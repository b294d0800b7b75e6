"""Compiled functions of the preactivations, each of which has its own scale on every input."""

import math

import numpy as np

from widesweep_pipeline.arrays import Array
from widesweep_pipeline.machine.compilation import compiled
from widesweep_pipeline.machine.vector_math import like


@compiled
def stein_terms(
    table: Array, spread: Array, nodes: int, z: Array, psi: Array, image: Array
) -> None:
    """psi(z) by straight lines between nodes, and z psi - spread^2 psi' with their exact slope.

    Each input has a `spread`, and a row of `table` that is centred on zero, has this many `nodes`
    for each spread, and ends flat. The other arrays are (networks, inputs, neurons).
    """
    below = np.empty(z.shape[2], np.uint32)
    for network in range(len(z)):
        for x in range(len(table)):
            row, own, values, images = table[x], z[network, x], psi[network, x], image[network, x]
            density, weight = like(spread[x], nodes) / spread[x], like(spread[x], nodes) * spread[x]
            centre, last = like(weight, (row.size - 1) / 2), like(weight, row.size - 2)
            for i in range(own.size):  # in three loops, two of which then vectorise
                place = own[i] * density + centre
                below[i] = np.int32(min(place, last) if place > 0 else like(place, 0))
            for i in range(own.size):
                values[i], images[i] = row[below[i]], row[below[i] + np.uint32(1)]
            for i in range(own.size):
                rise = images[i] - values[i]
                values[i] += (own[i] * density + centre - like(centre, np.int32(below[i]))) * rise
                images[i] = own[i] * values[i] - weight * rise


@compiled
def activate_with_ramps(negative_slope: float, width: float, h: Array, value: Array) -> None:
    """A piecewise linear unit's exact `value`, with a ramp for its slope, which overwrites `h`.

    The ramp's `width` is in units of the root mean square of each row.
    """
    for x in range(len(h)):
        row, values, squares = h[x], value[x], like(h[0, 0], 1e-30)
        for i in range(row.size):
            squares += row[i] * row[i]
        sharpness = like(squares, 1 / (width * math.sqrt(squares / row.size)))
        zero, one, leak = like(squares, 0), like(squares, 1), like(squares, negative_slope)
        for i in range(row.size):
            values[i] = row[i] if row[i] > zero else leak * row[i]
            ramp = min(max(row[i] * sharpness + like(squares, 0.5), zero), one)
            row[i] = leak + (one - leak) * ramp
