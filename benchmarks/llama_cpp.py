"""Times llama.cpp on a model's weights. It needs ``llama-bench`` on the path, and the gguf package.

Build llama.cpp for the machine, as its default is, from a version that has ``--load-mode``, such as the one
in llama-cpp-python 0.3.38. conda-forge's b9222 uses no AVX, and is far slower.
"""

import importlib
import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

FORMATS = ("F32", "BF16", "Q8_0", "Q4_0")


def is_installed() -> bool:
    return bool(shutil.which("llama-bench") and find_spec("gguf"))


def write(path: Path, weights: dict[str, Any], config: dict[str, Any], format: str) -> None:
    """Write a Llama model with every matrix in one format, and no vocabulary.

    The rows of queries and keys keep transformers' order, which changes llama.cpp's logits but not its work.
    """
    gguf = importlib.import_module("gguf")
    file, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[format]
    file.add_tokenizer_model("no_vocab")
    file.add_vocab_size(config["vocab_size"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_block_count(config["num_hidden_layers"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, x in weights.items():
        theirs = names.get_name(f"model.{name}", try_suffixes=[".weight"])
        if x.ndim == 1:
            file.add_tensor(theirs, x)
        else:
            file.add_tensor(theirs, gguf.quantize(x, kind), raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def decoding_times(path: Path, positions: range, threads: int) -> dict[bool, list[float]]:
    """Return some samples of the seconds that all the tokens take, without flash attention and with it."""
    options = {"model": path, "n-prompt": 0, "n-depth": positions.start, "n-gen": len(positions)}
    # Without mmap, the weights can lie in huge pages, as NumPy's do.
    options |= {"load-mode": "none", "threads": threads, "flash-attn": "off,on"}
    options |= {"repetitions": 3, "output": "json"}
    command = ["llama-bench", *(word for name, x in options.items() for word in (f"--{name}", str(x)))]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")
    return {bool(row["flash_attn"]): [x / 1e9 for x in row["samples_ns"]] for row in json.loads(done.stdout)}
