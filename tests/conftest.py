"""Skips the tests that need a library which only the dev extra installs, so that the rest run anywhere."""

import pytest

_OPTIONAL = "PIL array_api_extra autograd huggingface_hub jax marray ml_dtypes".split()
_OPTIONAL += "tokenizers torch transformers xarray".split()


def _skip_if_optional(error):
    missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
    if isinstance(missing, ModuleNotFoundError) and missing.name in _OPTIONAL:
        pytest.skip(f"{missing.name} is not installed", allow_module_level=True)


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            _skip_if_optional(error)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        _skip_if_optional(error)
        raise
