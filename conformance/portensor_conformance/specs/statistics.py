"""Specs of the statistics."""

from ..spec import Spec

SPECS: list[Spec] = []
