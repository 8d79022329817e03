"""torch and JAX for tests that must be collected without them. Touching an absent one skips the test."""

import importlib

import pytest


class Absent:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":  # which pytest looks for as it collects
            raise AttributeError(attribute)
        pytest.skip(f"{self._name} is not installed")


def optional(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return Absent(name)
