"""Bayesian layers as pytrees."""
