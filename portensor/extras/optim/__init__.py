"""Optimisers over nested parameters, with gradient clipping and schedules for the learning rate."""

from .clipping import clip_by_global_norm
from .optimizer import Optimizer
from .rules import adam, adamw, sgd
from .schedules import cosine_schedule, inverse_sqrt_schedule
from .solvers import minimize

__all__ = [
    "Optimizer",
    "adam",
    "adamw",
    "clip_by_global_norm",
    "cosine_schedule",
    "inverse_sqrt_schedule",
    "minimize",
    "sgd",
]
