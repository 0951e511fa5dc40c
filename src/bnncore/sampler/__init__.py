"""Microcanonical Langevin Monte Carlo, for any log density with a gradient."""
