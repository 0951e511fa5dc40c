"""The Laplace approximation: curvature + prior = posterior."""
