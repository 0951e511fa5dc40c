"""Symmetric matrices that are held in a structured form, and their factorisations."""
