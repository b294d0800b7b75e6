import numpy as np
import pytest

from support import attempt, dynamics_parameters, reference, solve
from widesweep_pipeline.kernels import proximal_prior

MODEL = {"P": 3, "d": 3, "P_test": 2, "sigma0": 0.7}


@pytest.mark.parametrize("case", reference("dynamics")["proximal"], ids=lambda case: case["id"])
def test_reference_cases_hold(case):
    model = dynamics_parameters(case) | {"proximal_lambda": case["lambda"], "steps": case["steps"]}
    theory = solve("ndk_proximal", **model)
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(getattr(theory, name.replace("mean", "f")), expected, atol=1e-9)
    np.testing.assert_allclose(theory.natural_time, np.array(case["steps"]) / case["lambda"])


def test_the_theory_tends_to_the_ndk_like_one_over_lambda():
    model = MODEL | {"T": 0.3, "activation": "erf", "full_covariance": True, "two_time": True}
    limit = solve("ndk", times=[0, 0.5, 2], **model)
    coarse, fine = (
        solve("ndk_proximal", proximal_lambda=n, steps=[0, n // 2, 2 * n], **model)
        for n in (32, 64)
    )
    for name in ("f_test", "var_train", "cov_test", "cov_full"):
        gaps = [getattr(each, name) - getattr(limit, name) for each in (coarse, fine)]
        assert np.abs(gaps[0]).max() / np.abs(gaps[1]).max() == pytest.approx(2, abs=0.1)
        assert np.abs(2 * gaps[1] - gaps[0]).max() < 3e-4  # the term in 1/lambda^2


def test_the_integral_form_of_the_kernel_equals_the_difference(monkeypatch):
    model = MODEL | {"T": 1e-3, "depth": 2, "proximal_lambda": 10, "steps": [1, 80]}
    integral = solve("ndk_proximal", **model)
    monkeypatch.setattr(proximal_prior, "_SAFE_DIFFERENCE", 0)
    difference = solve("ndk_proximal", **model)
    np.testing.assert_allclose(integral.f_test, difference.f_test, atol=1e-8)
    np.testing.assert_allclose(integral.var_test, difference.var_test, atol=1e-8)


def test_at_zero_temperature_a_step_is_ridge_regression_with_the_ntk():
    # One linear layer has the NTK 2 sigma0^2 K_in: the NNGP kernel at sigma^4 = 2 sigma0^2.
    model = MODEL | {"activation": "linear"}
    ridge = solve("nngp", T=3, sigma=(2 * 0.7**2) ** 0.25, **model)
    for T in (0, 1e-14):
        step = solve("ndk_proximal", T=T, proximal_lambda=3, steps=[1], **model)
        np.testing.assert_allclose(step.f_test[0], ridge.f_test, atol=1e-9)


def test_the_theory_refuses_a_network_that_is_not_lazy():
    result = attempt("ndk_proximal", T=1, gamma=1, proximal_lambda=1, steps=[1], **MODEL)
    assert result.status == "not_applicable"
