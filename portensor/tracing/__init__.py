"""Tracing: the primitives, the tracers that reduce the array API to them, and the recorded graph."""
