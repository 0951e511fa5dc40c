"""Laplace posteriors from Dask arrays that are larger than memory."""

from bnn_adapters.dask.summary import fit_laplace, summarize

__all__ = ["fit_laplace", "summarize"]
