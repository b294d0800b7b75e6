"""The Hamiltonian trajectory of every sampler, and its Metropolis test.

The energy is a Gaussian plus a remainder. A step turns position and velocity exactly in the
Gaussian, and kicks the velocity by the remainder halfway. Time is the angle of that turn, and
energies are in units of T. The test (Duane, Kennedy, Pendleton and Roweth 1987) makes a chain exact
whatever its step. HMC of all the weights takes these steps in the loops of training (hmc.py).
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from widesweep_pipeline.arrays import Array
from widesweep_pipeline.control import current_control
from widesweep_pipeline.machine.compilation import compiled
from widesweep_pipeline.machine.noise import Stream, normals
from widesweep_pipeline.machine.vector_math import like
from widesweep_pipeline.networks.network import Weights, squared_norms

Force = Callable[[Weights], Weights]
_STEPS_PER_PAUSE = 16


class Proposal(NamedTuple):
    weights: Weights
    prior_rise: Array
    before: Array
    after: Array
    """Both are the squared momenta; (networks, layers)."""


class Move(NamedTuple):
    """What the test has made of each chain's proposal."""

    energy_error: Array
    """It was accepted with the probability exp(-energy_error)."""
    accepted: Array
    kinetic_before: Array
    kinetic_after: Array


@compiled
def _kick_and_turn(x: Array, v: Array, slope: Array, kick: float, angle: float) -> None:
    """The turn is three shears, which keep the volume even with their factors rounded."""
    tangent, sine = like(x[0], math.tan(angle / 2)), like(x[0], math.sin(angle))
    factor = like(x[0], kick)
    for i in range(x.size):
        speed = v[i] - factor * slope[i]
        place = x[i] + tangent * speed
        v[i] = speed = speed - sine * place
        x[i] = place + tangent * speed


def trajectory(
    position: Weights,
    velocity: Weights,
    gradient: Force,
    variances: Sequence[float],
    steps: int,
    angle: float,
) -> tuple[Weights, Weights]:
    """`variances` times `gradient` is the Gaussian's covariance times the remainder's gradient."""
    axes = [np.argsort(x.strides, kind="stable")[::-1] for x in position]  # as they lie in memory
    xs, vs = (
        [
            np.array(x.transpose(order), position[0].dtype, order="C")
            for x, order in zip(own, axes, strict=True)
        ]
        for own in (position, velocity)
    )
    position, velocity = (
        [x.transpose(order.argsort()) for x, order in zip(own, axes, strict=True)]
        for own in (xs, vs)
    )
    for step in range(steps + 1):
        if (step + 1) % _STEPS_PER_PAUSE == 0:
            current_control().pause()
        slopes, turn = gradient(position) if step else position, angle / (1 + (step in (0, steps)))
        for x, v, slope, order, variance in zip(xs, vs, slopes, axes, variances, strict=True):
            flat = x.ravel(), v.ravel(), slope.transpose(order).ravel()
            _kick_and_turn(*flat, angle * variance * bool(step), turn)
    return position, velocity


def propose(
    weights: Weights,
    momenta: Weights,
    gradient: Force,
    sigma: Sequence[float],
    steps: int,
    angle: float,
) -> Proposal:
    """A trajectory whose Gaussian is the prior. `momenta` are standard normal."""
    velocity = [scale * p for scale, p in zip(sigma, momenta, strict=True)]
    variances = np.square(sigma)
    new, velocity = trajectory(weights, velocity, gradient, variances.tolist(), steps, angle)
    old, now, before, after = map(squared_norms, (weights, new, momenta, velocity))
    return Proposal(new, (now - old) @ (0.5 / variances), before, after / variances)


def thresholds(key: int, step: int, streams: Array) -> Array:
    """One exponential number for each chain: half the squared length of two normal ones."""
    pairs = normals(key, Stream.PROBE, step + 1, streams, 2).astype(float)
    return np.asarray(np.vecdot(pairs, pairs) / 2)


def metropolis(proposal: Proposal, rise: Array, threshold: Array, allowance: float) -> Move:
    """`rise` is that of the remainder.

    Far from equilibrium a trajectory turns much energy over, and its error is in proportion. In the
    warm-up, `allowance` forgives that share of it. Only without one is the test exact.
    """
    before, after = proposal.before.sum(axis=1) / 2, proposal.after.sum(axis=1) / 2
    error = proposal.prior_rise + rise + (after - before)
    if allowance:
        error = np.abs(error) - allowance * np.abs(after - before)
    error[~np.isfinite(error)] = np.inf
    return Move(error, error < threshold, before, after)
