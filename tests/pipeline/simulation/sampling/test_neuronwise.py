"""The algebra of a sweep over the neurons, and where that sampler is used or refused."""

import numpy as np
import pytest

from support import assert_within_errors, attempt, make_point, solve
from widesweep_pipeline.data.dataset import load_dataset
from widesweep_pipeline.ensembles.setup import choose_span
from widesweep_pipeline.fused.neurons import judge_in_turn
from widesweep_pipeline.runs.sampling.choice import choose
from widesweep_pipeline.steppers.collapsed import ShiftedLabels

RELU = {"d": 6, "P": 9, "P_test": 6, "T": 0.3, "N": 20, "sampler": "neuronwise"}


@pytest.mark.parametrize(
    ("outputs", "gain", "relief"), [(1, 1.0, 0.0), (3, 1.0, 0.0), (2, 0.7, 1e-3)]
)
def test_each_test_sees_the_change_of_the_collapsed_energy(outputs, gain, relief):
    rng, P, N, ridge = np.random.default_rng(0), 11, 21, 0.05
    features, proposed = rng.standard_normal((2, P, N + 1)) / np.sqrt(N)  # the last is the bias
    y, thresholds = rng.standard_normal((P, outputs)), rng.exponential(size=N)

    def covariance(features):
        return features @ features.T + ridge * np.eye(P)

    def misfit(features):
        return np.sum(y * np.linalg.solve(covariance(features), y))

    def energy(features):
        of_labels = ShiftedLabels(ridge, gain, relief).energy(misfit(features))
        return of_labels + outputs / 2 * np.linalg.slogdet(covariance(features))[1]

    expected, rises = features.copy(), []
    for i in range(N):
        trial = expected.copy()
        trial[:, i] = proposed[:, i]
        rises.append(energy(trial) - energy(expected))
        expected = trial if rises[-1] < thresholds[i] else expected
    assert set(rises < thresholds) == {True, False}

    inverse, (found, weights) = np.linalg.inv(covariance(features)), np.zeros((2, 1, N))
    vectors = np.vstack([proposed.T[:N], features.T[:N], y.T])
    products, labels = vectors @ inverse @ vectors.T, np.array([[gain], [relief]])
    judge_in_turn(products[None], *labels, thresholds[None], found, weights)
    np.testing.assert_allclose(found[0], rises, atol=1e-10)
    moved = np.flatnonzero(np.tile(rises < thresholds, 2))
    lines = vectors[moved] @ inverse
    inverse += lines.T @ products[np.ix_(moved, moved)] @ lines
    np.testing.assert_allclose(inverse, np.linalg.inv(covariance(expected)), atol=1e-10)


def test_it_is_exact_where_n_is_near_p():
    model = {"activation": "linear", "d": 40, "P": 30, "P_test": 10, "N": 50, "T": 1e-3}
    sampled = solve("equilibrium", sampler="neuronwise", replicas=16, tolerance=0.015, **model)
    exact = solve("linear_exact", **model)
    assert sampled.converged
    for name in ("q", "test_variance"):
        found, error = getattr(sampled, name), getattr(sampled, f"{name}_sem")
        assert_within_errors(found, error, getattr(exact, name), 4, lets_through=0.05)


def test_auto_takes_it_where_the_other_samplers_need_short_steps():
    point = make_point("equilibrium", d=60, P=120, P_test=10, N=240, T=1e-3)
    data = load_dataset(point.dataset)
    assert choose(point, data, choose_span(point, data)).sampler == "neuronwise"


def test_it_does_not_slow_down_as_the_temperature_falls():
    model = RELU | {"N": 40, "tolerance": 0.1}
    warm, cold = (solve("equilibrium", **model | {"T": T}) for T in (1e-2, 1e-8))
    assert cold.converged
    assert cold.step_count < 2 * warm.step_count


@pytest.mark.parametrize(
    "change",
    [
        {"depth": 2},
        {"architecture": "conv", "input_shape": [6, 1]},
        {"activation": "linear", "N": 10**6},
        {"dt": 0.1},
        {"loss": "soft_hinge", "dataset": "orthogonal", "d": 9},
    ],
    ids=str,
)
def test_it_is_refused_where_it_has_no_meaning(change):
    result = attempt("equilibrium", **RELU | change)
    assert (result.status, "neuronwise" in result.error) == ("not_applicable", True)


def test_rounding_that_would_spoil_the_tests_stops_the_run():
    result = attempt("equilibrium", **RELU | {"N": 6, "T": 1e-11, "max_steps": 500})
    assert (result.status, "close to singular" in result.error) == ("diverged", True)


def test_a_leverage_that_rounds_to_one_is_no_failure():
    model = {"N": 1, "P": 1, "d": 6, "T": 1e-6, "sigma": 4, "dtype": "float32", "max_steps": 24}
    assert attempt("equilibrium", sampler="neuronwise", **model).status != "failed"


@pytest.mark.long
def test_a_rich_network_has_not_converged_while_its_heaviest_neuron_is_stuck():
    """All else that is watched has mixed by then."""
    task = {"dataset": "digits", "classes": [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]], "normalize": True}
    model = {"P": 60, "P_test": 20, "N": 200, "T": 0.01, "gamma0": 3, "sampler": "neuronwise"}
    effort = {"state": "start", "replicas": 8, "tolerance": 0.1, "max_steps": 1000}
    assert not solve("equilibrium", **task, **model, **effort).converged
