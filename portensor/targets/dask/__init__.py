"""The Dask target: one fused task for each chunk and pass, in memory that does not grow with the data."""
