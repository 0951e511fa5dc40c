"""Bayesian layers as torch modules."""
