"""Probabilistic backpropagation (Hernández-Lobato and Adams, 2015)."""
