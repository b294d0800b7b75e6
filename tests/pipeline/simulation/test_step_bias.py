"""The error bars of langevin cover the bias of its steps, and its timescales are the true ones."""

import numpy as np
import pytest

from support import attempt, rms, solve
from widesweep_pipeline.control import Control, controlled_by

MEAN_FIELD = {"activation": "linear", "gamma": 1, "P": 8, "d": 6, "P_test": 12, "T": 0.01}
CURVES = ["f_train", "f_test", "train_loss", "test_loss", "learned_fraction", "readout_norm"]
CURVES += ["weight_variance", "kernel_change", "kernel_alignment"]


def deviations(ours, exact, name):
    return (getattr(ours, name) - getattr(exact, name)) / getattr(ours, f"{name}_sem")


@pytest.mark.parametrize("N", [10**6, 10**9])
@pytest.mark.parametrize("steps", [{}, {"dt": 0.005}, {"integrator": "euler_maruyama"}], ids=str)
def test_very_wide_networks_are_within_their_errors_of_the_limit(N, steps):
    model = MEAN_FIELD | {"N": N, "times": [0.03, 0.1, 0.3, 1, 3]}
    ours, exact = solve("langevin", **model, **steps), solve("linear_ode", **model)
    assert 0.5 < rms([rms(deviations(ours, exact, name)) for name in CURVES]) < 1.8
    assert rms(ours.f_test_sem) < 0.01 * rms(exact.f_test)


def test_the_bias_of_exponential_steps_is_measured_too():
    model = MEAN_FIELD | {"N": 10**14, "T": 1e-4, "P": 4, "sigma0": 0.6, "times": [300, 1e3]}
    ours = solve("langevin", **model, integrator="exponential", replicas=16)
    assert ours.exponential_step_count > 50
    for name in ("f_test", "weight_variance", "kernel_change"):
        assert 0.5 < rms(deviations(ours, solve("linear_ode", **model), name)) < 1.5, name


def test_a_smaller_step_gives_a_smaller_error():
    model = MEAN_FIELD | {"N": 10**12, "times": [0.3], "replicas": 4}
    coarse, fine = (solve("langevin", **model, step_scale=scale) for scale in (1, 0.25))
    assert rms(coarse.f_test_sem) / rms(fine.f_test_sem) == pytest.approx(4, rel=0.15)


def test_a_variance_that_the_step_inflates_has_an_error_to_match():
    model = {"activation": "linear", "dataset": "orthogonal", "P": 4, "N": 10**6, "T": 0.01}
    model |= {"times": [20], "two_time": True}
    ours = solve("langevin", **model, replicas=4000, integrator="euler_maruyama", dt=0.4)
    exact = solve("ndk", **model)
    assert (ours.var_train > 1.5 * exact.var_train).all()
    assert 0.5 < rms(deviations(ours, exact, "var_train")) < 1.5


def test_a_residual_that_decays_exponentially_is_within_its_errors():
    """Without noise, the step's bias of such a mode grows beyond any scatter."""
    model = {"activation": "linear", "dataset": "orthogonal", "P": 4, "N": 10**9, "T": 0}
    model |= {"times": [1, 3, 5]}
    ours, exact = solve("langevin", **model), solve("ntk", **model)
    assert 0.7 < rms(deviations(ours, exact, "discrepancy")) < 1.3


def test_the_half_time_is_the_same_on_any_grid():
    model = MEAN_FIELD | {"N": 4096, "d": 8, "P_test": 16, "sigma0": 0.1}
    exact = solve("linear_ode", **model, times=np.geomspace(0.01, 10, 200)).t_half
    assert exact == pytest.approx(0.612, rel=0.01)
    for times in ([0.01, 0.1, 1, 10], [0.03, 0.3, 3, 10], [10]):
        ours = solve("langevin", **model, times=times)
        assert abs(ours.t_half - exact) < 3 * ours.t_half_sem < 0.02 * exact


def test_where_the_noise_is_small_all_three_timescales_are_found():
    model = MEAN_FIELD | {"N": 10**6, "P_test": 100}
    ours = solve("langevin", **model, times=[100])
    exact = solve("linear_ode", **model, times=np.geomspace(0.01, 100, 300))
    for name in ("t_half", "t_settle"):
        assert abs(deviations(ours, exact, name)) < 4
        assert getattr(ours, f"{name}_sem") < 0.02 * getattr(exact, name)
    assert ours.t_best_resolved == exact.t_best_resolved


@pytest.mark.parametrize("pairing", ["none", "mirrored"])
def test_noise_in_the_mean_draws_no_false_learning_curve(pairing):
    model = {"dataset": "digits", "N": 512, "P": 10, "P_test": 100, "T": 0.01, "times": [0.01]}
    ours = solve("langevin", **model, pairing=pairing)
    assert np.abs(deviations(ours, solve("ndk", **model, variance=False), "test_error")).max() < 2.5
    assert pairing == "none" or ours.test_error_sem.max() < 0.05


@pytest.mark.parametrize("method", ["langevin", "proximal"])
@pytest.mark.parametrize(
    "extreme",
    [
        *({"T": T} for T in (1e300, 1e-300)),
        *({"epsilon": size} for size in (1e200, 1e100, 1e30)),
        *({name: size} for name in ("sigma0", "sigma") for size in (1e100, 1e30, 1e-100)),
        {"times": [1e300], "proximal_lambda": 1e-300},
        {"times": [1e-300], "proximal_lambda": 1e300},
        {"dt": 1e-300},
    ],
    ids=str,
)
def test_extreme_inputs_end_in_numbers_or_in_a_verdict(method, extreme):
    model = {"T": 0.1, "N": 8, "P": 4, "d": 3, "P_test": 2, "replicas": 4, "times": [1]}
    model |= {"max_leapfrogs": 2}
    result = attempt(method, **model | {"proximal_lambda": 2, "steps": [2]} | extreme)
    if result.status == "done":
        for name in ("f_test", "f_test_sem", "test_loss", "var_test", "weight_variance_sem"):
            assert np.isfinite(result.values[name]).all(), name
    else:
        assert result.status in ("diverged", "not_applicable"), result.error


def test_added_replicas_keep_the_bias_of_the_step_in_the_errors():
    model, kept = MEAN_FIELD | {"N": 10**8, "T": 5, "sigma0": 1.6, "times": [0.03, 0.1, 0.3]}, []
    with controlled_by(Control(keep=kept.append)):
        solve("langevin", **model, replicas=16)
    with controlled_by(Control(kept=lambda: kept[0])):
        ours = solve("langevin", **model, replicas=32)
    exact = solve("linear_ode", **model)
    assert 0.5 < rms([rms(deviations(ours, exact, name)) for name in CURVES]) < 1.8
