"""Traced arrays: spellings, promotion, decomposition into primitives, and views and writes."""
