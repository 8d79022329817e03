"""A published model's files, from a folder or by name from the Hugging Face Hub."""

import functools
import json
from pathlib import Path
from typing import Any

import portensor as pt
from command_line import needs

with needs("examples"):
    import huggingface_hub

#: Each call asks the Hub whether a file has changed, and weights may be read in many parts.
_download = functools.cache(lambda model, name: huggingface_hub.hf_hub_download(model, name))


def file_of(model: str, name: str) -> Path:
    if Path(model).is_dir():
        if not Path(model, name).is_file():
            raise FileNotFoundError(f"the folder {model} has no {name}")
        return Path(model, name)
    try:
        return Path(_download(model, name))
    except (OSError, ValueError) as error:
        raise OSError(f"{model} is not a folder, and the Hub gave no {name} for it: {error}") from None


def config_of(model: str) -> dict[str, Any]:
    return json.loads(file_of(model, "config.json").read_bytes())


def weights_of(model: str, like: Any, prefix: str = "", dtype: str = "float32") -> dict[str, Any]:
    """Return the arrays whose names have a prefix, with floats in a dtype, on the backend of ``like``."""
    path = file_of(model, "model.safetensors")
    return pt.io.load(path, like=like, names=lambda name: name.startswith(prefix), dtype=dtype)
