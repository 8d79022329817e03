import gc
import os

import pytest

from portensor_conformance import TARGETS, Effort, Unavailable


def pytest_collection_finish():
    # The collector would walk through every loaded library again and again.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(params=TARGETS)
def target(request):
    try:
        return TARGETS[request.param]()
    except Unavailable as reason:
        pytest.skip(f"{request.param} was not run: {reason}")


@pytest.fixture
def effort():
    given = {name: os.environ.get(f"CONFORMANCE_{name.upper()}") for name in Effort._fields}
    return Effort(**{name: int(value) for name, value in given.items() if value})
