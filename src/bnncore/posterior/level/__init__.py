"""The level of a network's uncertainty: its noise, its prior and its temperature.

Curvature gives only the shape. The level needs the error on rows that the network has not seen,
which its tangent kernel estimates from a sample of the training rows. The algebra is on the host.
"""
