"""Figures. Checking a spec's tables does not import matplotlib."""

from widesweep.plots.tables import check_plot_tables, draw_plot_tables

__all__ = ["check_plot_tables", "draw_plot_tables"]
