"""Ensembles of finite networks, and the drivers that take them through time."""
