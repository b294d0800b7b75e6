"""BlackJAX's samplers on the posterior of one ReLU layer, each as a jitted run that records R2."""

import math
import time
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np


class Run(NamedTuple):
    draws: np.ndarray
    seconds: float
    """CPU time of the sampling alone: compilation, tuning and burn-in are free."""


class Posterior:
    def __init__(self, point, data):
        N, d = point.N, point.dataset.d
        X, y = jnp.asarray(data.X / math.sqrt(d)), jnp.asarray(data.y)
        teacher, (sigma, sigma_readout) = jnp.asarray(data.teacher), point.layer_sigma

        def log_density(weights):
            hidden, readout = weights
            f = jax.nn.relu(X @ hidden) @ readout / N**point.gamma
            prior = jnp.sum(hidden**2) / sigma**2 + jnp.sum(readout**2) / sigma_readout**2
            return -(point.chi / point.T * jnp.sum((f - y) ** 2) + prior) / 2

        def ratio(weights):
            hidden, readout = weights
            total = readout @ ((teacher @ hidden) ** 2 / jnp.linalg.norm(hidden, axis=0))
            return total / (2 * point.dataset.epsilon * math.sqrt(d) * N**point.gamma)

        self.log_density, self.ratio, self.T = log_density, ratio, point.T
        first, second, self.key = jax.random.split(jax.random.key(0), 3)
        self.start = (
            sigma * jax.random.normal(first, (d, N)),
            sigma_readout * jax.random.normal(second, (N,)),
        )
        self.start = self._scan(self._sgld_step(0.005), lambda x: x, 1, 40_000)(self.start)[0]

    def _sgld_step(self, dt):
        sampler = blackjax.sgld(lambda weights, batch: jax.grad(self.log_density)(weights))
        return lambda key, weights: sampler.step(key, weights, None, dt * self.T)

    def _scan(self, step, position, draws, stride):
        def draw(state, key):
            keys = jax.random.split(key, stride)
            state = jax.lax.scan(lambda state, key: (step(key, state), None), state, keys)[0]
            return state, self.ratio(position(state))

        self.key, key = jax.random.split(self.key)
        return jax.jit(lambda state: jax.lax.scan(draw, state, jax.random.split(key, draws)))

    def _timed(self, step, state, position, draws, stride):
        run = self._scan(step, position, draws, stride).lower(state).compile()
        start = time.process_time()
        ratios = np.asarray(run(state)[1], float)
        return Run(ratios[draws // 20 :], 0.95 * (time.process_time() - start))

    def sgld(self, dt, duration):
        """With the whole training set as its batch."""
        return self._timed(self._sgld_step(dt), self.start, lambda x: x, duration, round(1 / dt))

    def nuts(self, draws):
        warm_up = blackjax.window_adaptation(blackjax.nuts, self.log_density)
        (state, tuned), _ = warm_up.run(self.key, self.start, num_steps=300)
        step = blackjax.nuts(self.log_density, **tuned).step
        return self._timed(lambda *args: step(*args)[0], state, lambda x: x.position, draws, 1)

    def mclmc(self, draws, *, precondition):
        state = blackjax.mcmc.mclmc.init(self.start, self.log_density, self.key)
        state, tuned, _ = blackjax.mclmc_find_L_and_step_size(
            blackjax.mcmc.mclmc.build_kernel(),
            10_000,
            state,
            self.key,
            self.log_density,
            diagonal_preconditioning=precondition,
        )
        step = blackjax.mclmc(self.log_density, **tuned._asdict()).step
        return self._timed(lambda *args: step(*args)[0], state, lambda x: x.position, draws, 2)
