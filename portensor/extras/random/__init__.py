"""Random numbers that are the same on every backend, device and chunking."""

from .generator import Generator, default_rng
from .initializers import kaiming_normal, kaiming_uniform, xavier_normal, xavier_uniform

__all__ = ["Generator", "default_rng", "kaiming_normal", "kaiming_uniform", "xavier_normal", "xavier_uniform"]
