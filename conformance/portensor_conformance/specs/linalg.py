"""Specs of the linear algebra ops."""

from ..spec import Spec

SPECS: list[Spec] = []
