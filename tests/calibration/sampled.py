"""Points for `equilibrium` and `adaptive_full`."""

import importlib.util
import itertools

import numpy as np
from scipy import signal, special

import widesweep as ws
from calibration.metropolis import exact_posterior
from calibration.trials import Family, Verdict, deviations, log_uniform
from support import attempt, make_point
from widesweep_pipeline.control import Control, controlled_by
from widesweep_pipeline.data.dataset import load_dataset
from widesweep_pipeline.machine.device import Device

OUTPUTS = """f_train f_test var_train var_test train_loss test_loss test_variance network_loss
learned_fraction q q_layer q_matrix readout_norm weight_variance kernel_change kernel_alignment
kernel_eigenvalues R1 variance_along variance_across variance_ratio log_evidence
action_gap""".split()  # noqa: SIM905
_BUDGET = 100_000  # a tenth of the default, so that a hopeless point does not take an hour


def linear(rng, depths=(1, 1, 2, 3), coldest=1e-4):
    depth = int(rng.choice(depths))
    return {
        "activation": "linear",
        "depth": depth,
        "gamma": float(rng.choice([0.5, 1])),
        "T": log_uniform(rng, coldest, 100),
        "sigma": log_uniform(rng, 0.1, 3),
        "N": round(log_uniform(rng, 4, 1e6 if depth == 1 else 40)),
        "P": round(log_uniform(rng, 2, 16)),
        "d": round(log_uniform(rng, 2, 10)),
        "P_test": 6,
        "data_seed": int(rng.integers(2**30)),
        "seed": int(rng.integers(2**30)),
        "state": str(rng.choice(["start", "stable"])),
        "max_steps": _BUDGET,
    }


def nonlinear(rng):
    model = linear(rng)
    widest = 32 if model["depth"] == 1 else 10  # for the sake of the reference
    unit = str(rng.choice(["relu", "relu", "erf", "tanh", "gelu"]))
    return model | {
        "activation": unit,
        "N": round(log_uniform(rng, 4, widest)),
        "P": min(model["P"], 10),
    }


def settings(rng):
    """A user's own choices. Steps with all the weights grow as the root of 1/T."""
    sampler = str(rng.choice(["hmc", "hmc", "collapsed"]))
    model = linear(rng, coldest={"hmc": 1e-2, "collapsed": 1e-4}[sampler])
    model |= {
        "sampler": sampler,
        "sigma": min(model["sigma"], 1.5),
        "replicas": int(rng.choice([1, 4, 16, 40])),
    }
    return model | {"tolerance": log_uniform(rng, 0.015, 0.1), "sigma0": log_uniform(rng, 0.03, 3)}


def by_neuron(rng, unit="linear"):
    """Networks at least as wide as P, which the labels do not strain much."""
    model = linear(rng, depths=[1], coldest=1e-2) | {"activation": unit, "gamma": 0.5}
    model |= {"P": min(model["P"], 10), "sigma": log_uniform(rng, 0.5, 3), "sampler": "neuronwise"}
    model["N"] = round(model["P"] * log_uniform(rng, 1, 3))
    return model | {"sigma0": log_uniform(rng, 0.03, 10), "evidence": bool(rng.random() < 0.2)}


def moderate(rng):
    """Up to N = 1,000 and P = 100. Deep layers are narrower, as their cost grows with N^2."""
    model = linear(rng, coldest=1e-2) | {"sigma": log_uniform(rng, 0.7, 1.5), "state": "stable"}
    N, P = (log_uniform(rng, *x) for x in [(50, 1000 if model["depth"] == 1 else 100), (20, 100)])
    model |= {"N": round(N), "P": round(P), "d": round(P * log_uniform(rng, 0.2, 1.5))}
    if model["depth"] > 1:
        model |= {"d": min(model["d"], round(N / 3)), "gamma": 0.5}
    return model | {"tolerance": 0.1, "replicas": 8}


def crowded(rng):
    """Nonlinear, with N from 1.5 P to 4 P: guided moves, rounded kinks and float32."""
    P, depth = int(rng.integers(16, 33)), int(rng.choice([1, 1, 2]))
    model = {"P": P, "N": round(P * log_uniform(rng, 1.5, 4)), "d": int(rng.integers(8, 40))}
    model |= {"activation": str(rng.choice(["relu", "relu", "erf", "gelu"])), "depth": depth}
    model |= {"sampler": "neuronwise" if depth == 1 else "collapsed", "P_test": 20}
    model |= {name: int(rng.integers(2**30)) for name in ("seed", "data_seed")}
    return model | {"T": log_uniform(rng, 0.03, 0.3), "tolerance": 0.07}


def action_gap(parameters):
    """Of the learned state above the empty one in a deep linear network, or infinite.

    The labels are Gaussian with q times the prior's kernel, and q is a product of chi-square laws.
    """
    point = make_point("linear_exact", **parameters)
    data, depth, logs = load_dataset(point.dataset), parameters["depth"], np.arange(-4, 12, 0.02)
    one = prior = point.N / 2 * (logs - np.exp(logs))
    for _ in range(depth - 1):
        rest = np.interp(logs[:, None] - logs, logs, one, -np.inf, -np.inf)
        prior = special.logsumexp(rest + prior, axis=1)
    levels, vectors = np.linalg.eigh(data.X @ data.X.T / parameters["d"])
    total = (
        np.outer(np.exp(logs), levels.clip(0)) * parameters["sigma"] ** (2 * depth + 2) + point.T
    )
    weights = prior - (np.log(total) + point.chi * (data.y @ vectors) ** 2 / total).sum(axis=1) / 2
    barriers = signal.argrelmin(weights)[0]
    if not len(barriers):
        return np.inf if logs[weights.argmax()] < 2 else -np.inf
    empty, learned = map(special.logsumexp, np.split(weights, barriers[:1]))
    return empty - learned


def near_a_line(rng):
    """Near a first-order transition, on either side, but where one state has all the weight."""
    model = {"activation": "linear", "epsilon": 0, "depth": 2, "gamma": 1, "P_test": 6}
    model |= {name: int(rng.integers(*x)) for name, x in [("N", (8, 17)), ("P", (6, 13))]}
    model |= {"d": int(rng.integers(3, 6)), "sigma": log_uniform(rng, 0.12, 0.2)}
    model |= {name: int(rng.integers(2**30)) for name in ("seed", "data_seed")}
    wanted, low, high = rng.choice([-1, 1]) * log_uniform(rng, 8, 60), 0.01, 1.0
    for _ in range(12):
        T = (low * high) ** 0.5
        low, high = (T, high) if action_gap(model | {"T": T}) < wanted else (low, T)
    return model | {"T": T, "tolerance": 0.05, "replicas": 8, "max_steps": _BUDGET}


def with_outputs(rng, model):
    """Biases, and up to three outputs of a random linear teacher."""
    sizes = {name: model.pop(name) for name in ("P", "d", "P_test", "data_seed")}
    X = rng.standard_normal((sizes["P"] + sizes["P_test"], sizes["d"]))
    y = X @ rng.standard_normal((sizes["d"], rng.integers(1, 4))) / np.sqrt(sizes["d"])
    y += 0.3 + 0.1 * rng.standard_normal(y.shape)
    parts = np.split(X, [sizes["P"]]) + np.split(y, [sizes["P"]])
    data = {
        name: x.round(3).tolist()
        for name, x in zip(["X", "X_test", "y", "y_test"], parts, strict=True)
    }
    return model | {"dataset": data, "sigma_bias": log_uniform(rng, 0.1, 2)}


def odd_inputs(rng):
    """Rows of any length, rows of zeros, and rows that come twice."""
    model = with_outputs(rng, nonlinear(rng) | {"P": int(rng.integers(4, 9))})
    X, X_test = (np.array(model["dataset"][name]) for name in ("X", "X_test"))
    X, X_test = (x * rng.uniform(0.05, 2, (len(x), 1)).round(2) for x in (X, X_test))
    X[rng.integers(2, len(X))] *= rng.integers(2)
    X[1], X_test[0], X_test[1] = X[rng.integers(2)], 0, X[0]
    model["dataset"] |= {"X": X.tolist(), "X_test": X_test.tolist()}
    return model | {"T": max(model["T"], 0.01), "sigma_bias": float(rng.choice([0, 0, 0.5]))}


def convolution(rng):
    model = linear(rng, depths=[1]) | {"d": 4, "architecture": "conv", "input_shape": [4, 1]}
    model |= {
        "filter_size": int(rng.choice([2, 3])),
        "pooling": str(rng.choice(["none", "average"])),
    }
    return model | {"N": round(log_uniform(rng, 4, 100)), "sigma_bias": float(rng.choice([0, 0.5]))}


def other_loss(rng):
    """Mild enough for importance sampling from the prior."""
    X, y = rng.standard_normal((7, 3)).round(3), np.array([1.0, -1.0, *rng.choice([-1.0, 1.0], 2)])
    return {
        "dataset": {"X": X[:4].tolist(), "y": y.tolist(), "X_test": X[4:].tolist()},
        "loss": str(rng.choice(["cross_entropy", "soft_hinge"])),
        "activation": "erf",
        "N": int(rng.integers(4, 10)),
        "T": log_uniform(rng, 0.4, 10),
        "seed": int(rng.integers(2**30)),
    }


def particles(rng):
    model = linear(rng, depths=[1], coldest=1e-2) | {"fluctuations": bool(rng.integers(2))}
    model |= {"replicas": 4, "tolerance": 0.1, "max_steps": 5000}
    return model | {"N": round(log_uniform(rng, 4, 200)), "P": min(model["P"], 6)}


def theory(name):
    def reference(parameters):
        result = attempt(name, **parameters)
        return result.values if result.values.get("converged", result.status == "done") else None

    return reference


def with_gap(parameters):
    return theory("linear_exact")(parameters) | {"action_gap": abs(action_gap(parameters))}


def plain_hmc(parameters):
    """It takes its predictions from the draws, with no average over the readout and no control."""
    result = attempt("equilibrium", **parameters | {"sampler": "hmc", "tolerance": 0.025})
    return result.values if result.values["converged"] else None


def metropolis(parameters):
    point = make_point("equilibrium", **parameters)
    return exact_posterior(point, load_dataset(point.dataset), parameters["seed"] % 2**20)


def importance_sampling(parameters):
    rng, N, data = np.random.default_rng(parameters["seed"]), parameters["N"], parameters["dataset"]
    X, draws = np.vstack([data["X"], data["X_test"]]), 60_000
    hidden = special.erf(X / np.sqrt(3) @ rng.standard_normal((draws, 3, N)))
    f = np.vecdot(hidden, rng.standard_normal((draws, 1, N))) / np.sqrt(N)
    margins = f[:, :4] * data["y"]
    is_hinge = parameters["loss"] == "soft_hinge"
    terms = np.logaddexp(0, 20 - 20 * margins) / 20 if is_hinge else np.logaddexp(0, -margins)
    weights, values = special.softmax(-terms.sum(axis=1) / parameters["T"]), {}
    for name, samples in {"f": f, "var": (f - weights @ f) ** 2}.items():
        mean = weights @ samples
        error = np.sqrt(weights**2 @ (samples - mean) ** 2)
        values |= {f"{name}_train": mean[:4], f"{name}_train_sem": error[:4]}
        values |= {f"{name}_test": mean[4:], f"{name}_test_sem": error[4:]}
    return values


def continued(parameters):
    """From a run with half of the chains and twice the tolerance."""
    kept = []
    with controlled_by(Control(keep=kept.append)):
        attempt("equilibrium", **parameters, replicas=8, tolerance=0.06)
    with controlled_by(Control(kept=lambda: kept[0])):
        return attempt("equilibrium", **parameters)


def in_pytorch(parameters):
    """Half of the points as a user's module, and half as the built-in network on that device."""
    import torch

    def module(point, data):
        sizes = itertools.pairwise([point.d, *point.layer_widths, 1])
        return torch.nn.Sequential(*(torch.nn.Linear(*pair, bias=False) for pair in sizes))

    if parameters["seed"] % 2:
        with controlled_by(Control(device=Device("torch:cpu"))):
            return attempt("equilibrium", **parameters)
    fan_ins = [parameters["d"], *[parameters["N"]] * parameters["depth"]]
    prior = {f"{i}.weight": parameters["sigma"] / n**0.5 for i, n in enumerate(fan_ins)}
    result = attempt(ws.with_model("equilibrium", "module", module, prior), **parameters)
    for name in ("weight_variance", "readout_norm", "q_layer", "kernel_eigenvalues"):
        result.values.pop(name, None)  # its weights hold the scales of the layers
    return result


def mild(rng):
    model = linear(rng, depths=[1, 2], coldest=0.1) | {"gamma": 0.5, "N": int(rng.integers(4, 12))}
    return model | {"sigma": log_uniform(rng, 0.6, 1.2), "tolerance": 0.08}


def against(reference, run=lambda parameters: attempt("equilibrium", **parameters)):
    def judge(parameters):
        result = run(parameters)
        assert result.status != "failed", f"{parameters}\n{result.traceback}"
        found = result.values
        if not found.get("converged"):
            return Verdict(False)
        if (expected := reference(parameters)) is None:
            return Verdict(True)
        z = deviations(found, expected, OUTPUTS)
        # Another state lies many errors away, and at least half of the posterior's width.
        shift = np.sum(np.square(found["f_test"] - expected["f_test"]))
        is_far = shift > np.sum(expected.get("var_test", 0)) / 4
        return Verdict(True, z, is_far and np.mean(np.square(z.get("f_test", 0))) > 36)

    return judge


def _particle_theory(parameters):
    return theory("linear_exact" if parameters["fluctuations"] else "adaptive")(parameters)


_EXACT, _METROPOLIS = against(theory("linear_exact")), against(metropolis)
FAMILIES = [
    Family(name, "equilibrium", share, draw, judge)
    for name, share, draw, judge in [
        ("linear", 8, linear, _EXACT),
        ("nonlinear", 5, nonlinear, _METROPOLIS),
        ("moderate sizes", 1, moderate, _EXACT),
        ("near a first-order line", 1, near_a_line, against(with_gap)),
        ("nonlinear, moderate sizes", 1, crowded, against(plain_hmc)),
        ("typed settings", 3, settings, _EXACT),
        ("evidence", 3, lambda rng: linear(rng) | {"evidence": True, "tolerance": 0.05}, _EXACT),
        ("continued", 2, linear, against(theory("linear_exact"), continued)),
        ("biases and outputs", 2, lambda rng: with_outputs(rng, linear(rng, depths=[1])), _EXACT),
        (
            "nonlinear biases and outputs",
            1,
            lambda rng: with_outputs(rng, nonlinear(rng)),
            _METROPOLIS,
        ),
        ("neuronwise", 2, lambda rng: with_outputs(rng, by_neuron(rng)), _EXACT),
        ("neuronwise, nonlinear", 2, lambda rng: by_neuron(rng, "relu"), _METROPOLIS),
        ("odd inputs", 2, odd_inputs, _METROPOLIS),
        ("convolution", 1, convolution, _EXACT),
        ("other losses", 1, other_loss, against(importance_sampling)),
    ]
]
FAMILIES.append(
    Family(
        "particles",
        "adaptive_full",
        1,
        particles,
        against(_particle_theory, lambda x: attempt("adaptive_full", **x)),
    )
)
if importlib.util.find_spec("torch"):
    _IN_PYTORCH = against(theory("linear_exact"), in_pytorch)
    FAMILIES.append(Family("chains in PyTorch", "equilibrium", 1, mild, _IN_PYTORCH))
