"""Adapters for NumPy, CuPy, torch, JAX and Dask. Import the one that you need."""
