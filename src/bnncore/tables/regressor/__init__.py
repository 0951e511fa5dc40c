"""A Bayesian network for tables, trained by Gauss-Newton steps with no autodiff."""
