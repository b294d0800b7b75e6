"""The Gaussian process limit: equilibrium at infinite width, and the baseline of [RRSH]."""

from widesweep_pipeline.arrays import Values
from widesweep_pipeline.data.dataset import Dataset
from widesweep_pipeline.kernels.spectrum import kernel_spectrum
from widesweep_pipeline.method import Method
from widesweep_pipeline.outputs import MEAN_PREDICTOR, PREDICTOR_VARIANCE, declare
from widesweep_pipeline.parameters.point import Point
from widesweep_pipeline.solvers.gaussian_process import posterior


def compute(point: Point, data: Dataset) -> Values:
    spectrum = kernel_spectrum("prior", point.dataset, point.activation, point.layer_sigma)
    return posterior(spectrum, point.T, chi=point.chi, variance=point.variance)


METHOD = Method(
    name="nngp",
    summary="Gaussian process posterior of the infinitely wide network",
    compute=compute,
    reads=("T", "N", "gamma", "activation", "layer_sigma", "variance"),
    outputs=declare(*MEAN_PREDICTOR, *PREDICTOR_VARIANCE),
)
