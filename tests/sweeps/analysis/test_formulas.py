"""A formula of outputs is an output with an error."""

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import widesweep as ws
from trees import assert_covers, method, noisy, tree
from widesweep.analysis import queries
from widesweep.plots import check_plot_tables

N = np.array([10, 20, 40, 80])


@pytest.fixture
def results():
    outputs = {"test_variance": lambda g: 3 / g["N"], "test_variance_sem": lambda g: 0.1 / g["N"]}
    limit = method({"T": [1.0]}, {"test_variance": lambda _: 0.5})
    return tree(sim=method({"N": N, "T": [1.0]}, outputs), limit=limit)


@pytest.mark.parametrize("text", ["sim/N * test_variance", "N * sim/test_variance"])
def test_a_multiple_of_an_output_has_that_multiple_of_its_error(results, text):
    found = ws.query(results, text)
    assert_allclose(found["N * test_variance"], 3)
    assert_allclose(found["N * test_variance_sem"], 0.1)
    assert_allclose(ws.fit(results, text, along="N")["exponent"], 0, atol=1e-9)


@pytest.mark.parametrize("text", ["a * N", "N * a"])
def test_a_formula_is_not_labelled_as_one_of_its_operands(text):
    data = method({"N": N}, {"a": lambda grid: 1 / grid["N"]})
    data["a"].attrs["long_name"] = "amplitude"
    (ax,) = ws.plot(data, text).axes
    assert ax.get_ylabel() == text.replace("*", "·")
    pyplot.close("all")


def test_a_method_is_constant_along_a_parameter_that_it_does_not_read(results):
    (ax,) = ws.plot(results, "test_variance / N", x="N").axes
    drawn = {line.get_gid(): line.get_ydata() for line in ax.lines}
    assert_allclose(drawn["limit/test_variance / N"], 0.5 / N)
    assert_allclose(drawn["sim/test_variance / N"], 3 / N**2)
    assert ax.get_ylabel() == "test variance / N"
    pyplot.close("all")
    table = queries.table(results, ["N * test_variance"], {"N": 20}, [])
    assert_allclose(table["N * test_variance"].to_numpy(float), [3, 10])


@pytest.mark.parametrize(("text", "truth"), [("log(a)", 0), ("1 / a**2", 1), ("a * b", 1)])
def test_errors_cover_for_bent_formulas_and_correlated_outputs(text, truth):
    data = noisy(method({"trial": np.arange(4000)}, {"a": lambda _: 1.0}), "a", 0.1)
    found = ws.query(data.assign(b=data["a"], b_sem=data["a_sem"]), text)
    assert_covers(found[text], found[f"{text}_sem"], truth, low=0.94)


@pytest.mark.parametrize("text", ["1 / a", "log(a)"])
def test_a_pole_within_the_noise_makes_a_point_doubtful(text):
    data = method({"T": [0.1, 1.0]}, {"a": lambda grid: grid["T"], "a_sem": lambda _: 0.1})
    assert ws.query(data, text)["converged"].values.tolist() == [False, True]


@pytest.mark.parametrize(("text", "limits"), [("N * test_loss", 1), ("0.1 - test_loss", 0)])
def test_only_a_multiple_of_a_loss_has_upper_limits(text, limits):
    data = method({"N": N}, {"test_loss": lambda g: 1 / g["N"], "test_loss_sem": lambda _: 0.01})
    (ax,) = ws.plot(data, text).axes
    assert sum(line.get_gid() == "upper limit" for line in ax.lines) == limits
    pyplot.close("all")


def test_a_wrong_formula_is_refused_before_the_run(results):
    def check(variable):
        check_plot_tables([{"variable": variable, "x": "N"}], ["scaling"], {"scaling": {"N": N}})

    check("N * test_variance / test_loss")
    for text, message in (("M * q", "no axis 'M'"), ("N * f_test", "varies over test_sample")):
        with pytest.raises(ws.InputError, match=message):
            check(text)
    with pytest.raises(ws.InputError, match="mixes sim and limit"):
        ws.query(results, "sim/test_variance - limit/test_variance")
