"""The control variate has the mean zero, removes most of the noise, and never adds to it."""

import numpy as np
import pytest

from support import assert_within_errors, make_point, rms, solve
from widesweep_pipeline.data.dataset import load_dataset
from widesweep_pipeline.ensembles.setup import choose_span, make_ensemble
from widesweep_pipeline.networks.activations import ACTIVATION_NAMES
from widesweep_pipeline.runs.sampling import sample
from widesweep_pipeline.runs.sampling.stein import controlled
from widesweep_pipeline.runs.sampling.stein_sums import DeepStein, ShallowStein
from widesweep_pipeline.steppers.readout import ReadoutProblem

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 4))
DATA = {"X": X[:2], "y": np.array([[1.2, -0.6], [-0.9, 1.0]]), "X_test": X[2:]}
ODD = np.array([X[0], X[0], 0 * X[0], 1e-12 * X[1], 3 * X[2], 0 * X[0], X[0], -X[0]])
ODD_DATA = {"X": ODD[:4], "y": np.array([1.2, 0.9, 0.4, -0.2]), "X_test": ODD[4:]}
ODD_MODEL = {"dataset": ODD_DATA, "sigma_bias": 0}


@pytest.mark.parametrize(
    "change",
    [
        *({"activation": name} for name in ACTIVATION_NAMES),
        {"depth": 2},
        {"activation": "tanh", "depth": 3},
        *(ODD_MODEL | {"activation": name} for name in ("relu", "softplus", "linear")),
        ODD_MODEL | {"depth": 2},
    ],
)
def test_its_mean_is_zero_under_importance_sampling(change):
    model = {"dataset": DATA, "N": 3, "T": 0.5, "sigma_bias": 0.4} | change
    point = make_point("equilibrium", sigma=0.9, sigma_readout=0.7, replicas=40_000, **model)
    data = load_dataset(point.dataset)
    prior = make_ensemble(point, data, choose_span(point, data), "float64", from_prior=True)
    of_depth = DeepStein if "depth" in change else ShallowStein
    stein = of_depth(top := ReadoutProblem(prior.model, data), prior, "float64")
    matrix = stein.regression.matrix
    matrix[...] = np.random.default_rng(1).uniform(-0.5, 0.5, matrix.shape)
    controls, energies = [], []
    for snapshot in prior.snapshots(np.inf):
        averaged, readout = top.predictions(snapshot, "float64")
        values = stein.observe(snapshot, readout, f := averaged["f"], costly=True)
        control = (f - values["f_controlled"]).reshape(len(f), -1)
        if "depth" not in change:  # and so is that of the control for the square
            control = np.hstack([control, values["f_times_control"] - values["f_with_control"]])
        controls.append(control)
        energies.append(readout.misfit / 2 + readout.log_determinant * top.y.shape[1] / 2)
    control, weights = np.concatenate(controls), np.exp(-np.concatenate(energies))
    weights /= weights.sum()
    control /= np.sqrt(weights @ control**2) + 1e-100
    error = np.sqrt(weights**2 @ control**2)
    assert_within_errors(weights @ control, error, 0, 4, lets_through=0.04, scale=1)


def test_an_input_of_zeros_has_the_prediction_zero():
    ours = solve("equilibrium", dataset=ODD_DATA, N=16, T=0.3, sampler="collapsed", max_steps=200)
    assert [ours.f_test[1], ours.var_test[1], ours.f_train[2]] == pytest.approx([0] * 3, abs=1e-6)


@pytest.mark.parametrize(
    ("change", "gain", "of_variance"),
    [({"N": 64, "P": 32, "d": 40}, 8, 4), ({"depth": 2}, 4, 0.99), ({"gamma": 1}, 2, 2)],
)
def test_the_same_draws_give_smaller_errors(change, gain, of_variance, monkeypatch):
    model = {"N": 48, "P": 12, "d": 16, "P_test": 30, "T": 0.1, "tolerance": 1e-3} | change
    ours = solve("equilibrium", max_steps=400, replicas=8, **model)
    monkeypatch.setattr(sample, "controlled", lambda plain, control: plain)
    plain = solve("equilibrium", max_steps=400, replicas=8, **model)
    assert (rms(plain.f_test_sem) / rms(ours.f_test_sem)) ** 2 > gain
    assert (rms(plain.var_test_sem) / rms(ours.var_test_sem)) ** 2 > of_variance
    assert plain.test_loss_sem > ours.test_loss_sem
    assert rms(ours.var_test - plain.var_test) < 1.3 * rms(plain.var_test_sem)
    np.testing.assert_allclose(ours.var_train, plain.var_train, rtol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_a_handful_of_draws_gives_no_negative_variance(seed):
    model = {"gamma": 1, "N": 94, "d": 12, "P": 36, "T": 0.3, "seed": seed}
    assert solve("equilibrium", replicas=1, max_steps=24, **model).var_test.min() > 0


def test_a_useless_control_gets_no_weight_and_one_of_any_size_the_best():
    shared, rest, other = np.random.default_rng(0).standard_normal((3, 16, 400))
    plain = shared + 0.1 * rest
    assert controlled(plain, 30 * other).var() < 1.002 * plain.var()
    assert controlled(plain, 4 * shared).var() == pytest.approx(0.01, rel=0.06)
