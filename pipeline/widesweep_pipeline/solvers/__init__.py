"""Numerical solvers behind the theories."""
