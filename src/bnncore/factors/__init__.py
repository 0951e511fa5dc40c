"""Factorisations of a posterior's precision."""
