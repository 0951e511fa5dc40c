"""Pure functions: linear algebra, special functions, Gaussians and their moments."""
