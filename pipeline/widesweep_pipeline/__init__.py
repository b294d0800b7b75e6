"""The numerics of widesweep: data, kernels, simulators and theories. Not a public API."""
