"""One linear hidden layer as a Gram factor: cost against width."""

from functools import partial

import peers
from points import ensemble_and_data, whole_point
from timing import Row, best_seconds

LINEAR = {"activation": "linear", "d": 100, "P": 100}


def measure() -> list[Row]:
    (ensemble, data), steps = ensemble_and_data(N=10**4, **LINEAR), 20
    runs = (
        partial(ensemble.advance, steps, 1e-3),
        peers.jax_steps(ensemble.model, data, 1e-3, steps),
    )
    ours, peer = (seconds / steps * 1e6 for seconds in best_seconds(*runs))
    rows = [Row("Linear step, N = 1e4, d = P = 100", ours, "JAX", peer, "µs", peer / ours, "≥ 20")]
    settings = {"langevin": {"times": [1, 10]}, "equilibrium": {"tolerance": 0.1}}
    for method, setting in settings.items():
        point = partial(whole_point, method, T=0.3, replicas=4, **LINEAR, **setting)
        wide, narrow = best_seconds(point(N=10**9), point(N=10**3), repeats=1)
        name = f"Linear `{method}`, d = P = 100: cost at N = 1e9 over 1e3"
        rows.append(Row(name, wide, "N = 1e3", narrow, "s", wide / narrow, "≤ 2"))
    return rows
