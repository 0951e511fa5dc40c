"""Jacobians, kept in factors where they can be, and the rules that give those factors."""
