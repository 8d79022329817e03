"""Ops beyond the core, reached as ``pt.nn``."""
