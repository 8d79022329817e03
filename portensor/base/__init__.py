"""Dtypes, shapes, index keys, nested structures and caches. Nothing here knows an array library."""
