"""Families of random points, the trial of one point, and the table of many.

To add a method, write a module with a list `FAMILIES`, and name it in `MODULES`.
"""

import importlib
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

MODULES = ["sampled", "trained"]
COVERAGE, GOOD_SHARE = 0.95, 0.9
"""Of the deviations within two errors, and of the points that are flagged good."""
LEAST_RMS = 0.5
"""Of z. Below it, errors cover only because they are far too wide."""
MOST_FAR = 0.02
"""Of a method's deviations beyond four errors. Student's t from three groups has 1.2% there."""
FEWEST_POINTS = 30
"""An output on fewer points is too noisy to judge: its coverage is good to 4% at this many."""
_FEWEST_OF_FAMILY, _MOST_FAR_OF_FAMILY = (
    10,
    0.05,
)  # so that its method's other points cannot hide it
_FALSE_ALARM = 1e-3  # for each of some eighty outputs
_ROUNDING = 2e-6  # of the largest entry. Smaller errors are those of float32, and are not compared.


class Verdict(NamedTuple):
    good: bool
    """The method's own flag."""
    z: dict = {}  # noqa: RUF012
    """The deviations of each output, in its errors. Empty if the reference failed."""
    wrong_state: bool = False


class Family(NamedTuple):
    name: str
    method: str
    share: float
    """Of all points, relative to the other families."""
    draw: Callable
    """From a NumPy generator to parameters, as plain JSON types."""
    judge: Callable
    """From those to a `Verdict`."""


class Summary(NamedTuple):
    points: int
    covered: float
    far: float
    rms: float


def families():
    modules = (importlib.import_module(f"calibration.{name}") for name in MODULES)
    return {family.name: family for module in modules for family in module.FAMILIES}


def log_uniform(rng, low, high):
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.3g}")


def deviations(found, expected, names):
    """z for each of these outputs that both have. The reference may have errors of its own."""
    z = {}
    for name in names:
        if name in found and name in expected and np.isfinite(expected[name]).any():
            error = np.hypot(found[f"{name}_sem"], expected.get(f"{name}_sem", 0))
            used = np.isfinite(expected[name])
            used &= ~(error <= _ROUNDING * np.nanmax(np.abs(expected[name])))
            if used.any():
                z[name] = np.asarray(found[name] - expected[name])[used] / np.asarray(error)[used]
    return z


def plan(chosen, points):
    """The family and the number of each point, in an order in which any first part is fair."""
    total = sum(family.share for family in chosen)
    counts = {family.name: int(np.ceil(points * family.share / total)) for family in chosen}
    places = [((i + 0.5) / count, name, i) for name, count in counts.items() for i in range(count)]
    return [(name, index) for _, name, index in sorted(places)]


def trial(name, index, seed):
    family, start = families()[name], time.process_time()
    parameters = family.draw(np.random.default_rng([seed, zlib.crc32(name.encode()), index]))
    verdict = family.judge(parameters)
    return {
        "family": name,
        "method": family.method,
        "index": index,
        "seed": seed,
        "parameters": parameters,
        "good": bool(verdict.good),
        "wrong_state": bool(verdict.good and verdict.wrong_state),
        "scores": {output: scores(z) for output, z in verdict.z.items()},
        "seconds": time.process_time() - start,
    }


def scores(z):
    """The shares within two errors and beyond four, and the mean square. NaN is beyond both."""
    size = np.nan_to_num(np.abs(z), nan=np.inf)
    squares = np.square(np.minimum(size, 4))  # few groups give z no variance
    return [float(np.mean(x)) for x in (size <= 2, size > 4, squares)]


def summary(rows):
    """From the `scores` of points, each of which counts once."""
    covered, far, square = np.mean(rows, axis=0)
    return Summary(len(rows), covered, far, np.sqrt(square))


def by_output(results):
    """For each method and output, over the points that are flagged good."""
    rows = defaultdict(list)
    for result in results:
        for output, own in result["scores"].items() if result["good"] else ():
            rows[result["method"], output].append(own)
    return {key: summary(own) for key, own in sorted(rows.items())}


def pooled(results):
    """Over all outputs of the points that are flagged good. None if none was compared."""
    rows = [np.mean([*x["scores"].values()], axis=0) for x in results if x["good"] and x["scores"]]
    return summary(rows) if rows else None


def failures(results):
    found = [f"{x['family']} {x['index']} is in a wrong state" for x in results if x["wrong_state"]]
    judged = {"/".join(key): own for key, own in by_output(results).items()}
    for name, own in judged.items():
        least = stats.binom.ppf(_FALSE_ALARM, own.points, COVERAGE) / own.points
        if own.points >= FEWEST_POINTS and own.covered < least:
            found.append(f"two errors of {name} cover only {own.covered:.0%}")
        if own.points >= FEWEST_POINTS and own.rms < LEAST_RMS:
            found.append(f"{name} has an rms z of only {own.rms:.2f}")
    for method in dict.fromkeys(result["method"] for result in results):
        own = pooled([result for result in results if result["method"] == method])
        if own and own.points >= FEWEST_POINTS:
            # A point's outputs together count as about four independent ones.
            least = stats.binom.ppf(_FALSE_ALARM, 4 * own.points, COVERAGE) / (4 * own.points)
            if own.covered < least or own.far > MOST_FAR:
                found.append(f"{method} covers {own.covered:.0%}, with {own.far:.1%} far off")
    for family in dict.fromkeys(result["family"] for result in results):
        own = pooled([result for result in results if result["family"] == family])
        if own and own.points >= _FEWEST_OF_FAMILY and own.far > _MOST_FAR_OF_FAMILY:
            found.append(f"{family} has {own.far:.1%} far off")
    if (share := np.mean([result["good"] for result in results])) < GOOD_SHARE:
        found.append(f"only {share:.0%} of the points are flagged good")
    return found


def table(results):
    """In Markdown."""

    def row(*cells):
        return f"| {' | '.join(map(str, cells))} |"

    def shown(own):
        if own is None:
            return 0, "", "", ""
        return own.points, f"{own.covered:.1%}", f"{own.far:.1%}", f"{own.rms:.2f}"

    columns = ("Compared", "Within 2 errors", "Beyond 4", "rms z")
    lines = [row("Family", "Points", "Flagged good", "Wrong state", *columns, "CPU seconds")]
    lines.append("|---" * 9 + "|")
    for name in [*sorted({result["family"] for result in results}), "all"]:
        own = [result for result in results if name in ("all", result["family"])]
        good, wrong, seconds = (sum(x[k] for x in own) for k in ("good", "wrong_state", "seconds"))
        lines.append(row(name, len(own), good, wrong, *shown(pooled(own)), round(seconds)))
    lines += ["", row("Method", "Output", *columns), "|---" * 6 + "|"]
    for (method, output), own in by_output(results).items():
        lines.append(row(f"`{method}`", f"`{output}`", *shown(own)))
    return "\n".join(lines)
