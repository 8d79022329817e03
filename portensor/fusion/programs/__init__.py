"""Runs a graph on arrays in memory, as kernels and calls of the host. The CPU and the GPU both do it so."""
