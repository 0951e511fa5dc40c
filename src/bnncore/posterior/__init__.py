"""The Laplace posterior: a summary of the data plus a prior, and what follows from them."""
