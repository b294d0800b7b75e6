"""Sweeps of Langevin-trained wide networks and their theories."""
