"""What an elementwise function does to jointly Gaussian variables.

A pair (u, v) is described by its means, its variances and its *variogram*, Var(u − v) / 2. Unlike a
covariance, the variogram keeps its precision when u and v are nearly equal.
"""
