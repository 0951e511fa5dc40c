"""Structures of the Gauss-Newton matrix: how a batch is gathered, and which operator it becomes."""
