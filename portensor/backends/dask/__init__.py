"""Dask arrays: the adapter, and its repairs."""
