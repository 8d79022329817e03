"""Fusion: one planner over recorded graphs, and the executors that run its plans."""

from .deferred import explain, fuse
from .settings import forced, plain

__all__ = ["explain", "forced", "fuse", "plain"]
