"""Many networks for one table, drawn by sampling or from Laplace posteriors."""
