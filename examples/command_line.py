"""What the models' command lines share: ``--backend``, and errors in one line."""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

MODULES = {"numpy": "numpy", "torch": "torch", "dask": "dask.array", "jax": "jax.numpy", "cupy": "cupy"}


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """End with one line if an import fails, which says what extra of portensor's to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        wanted = "jax" if extra == "jax" else f"'portensor[{extra}]'"
        sys.exit(f"error: this example needs {error.name}; run pip install {wanted}")


def array_of(backend: str) -> Any:
    """Return a float32 array to pass as ``like``. Nothing else in a model depends on the backend."""
    name, _, device = backend.partition(":")
    with needs(name):
        module, x = importlib.import_module(MODULES[name]), np.zeros(1, "float32")
    if device and not module.cuda.is_available():
        raise ValueError(f"{name} finds no CUDA device")
    return module.asarray(x, device=device) if device else module.asarray(x)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def new_parser(
    description: str | None, backends: Sequence[str] = (*MODULES, "torch:cuda")
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--backend", choices=backends, default="numpy", help="array library")
    return parser


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
