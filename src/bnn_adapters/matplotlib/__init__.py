"""Plots of any prediction, from any backend. They need the extra ``matplotlib``."""

from bnn_adapters.matplotlib.plots import plot_calibration, plot_intervals

__all__ = ["plot_calibration", "plot_intervals"]
