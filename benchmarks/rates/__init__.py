"""Tasks with full sweeps of the learning rate. Run `python -m benchmarks.rates`."""
