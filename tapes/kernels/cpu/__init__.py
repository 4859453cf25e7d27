"""Numba kernels for host arrays."""
