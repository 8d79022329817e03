"""The examples' models with random weights, and an optimiser's step, beside torch eager."""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch

import portensor as pt

from . import torch_models
from .timing import Run, check_agreement, medians, table

DISTILGPT2 = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 6,
    "layer_norm_epsilon": 1e-5,
}
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}


def _example(name: str) -> Any:
    """The examples are scripts, which import one another from their folder."""
    if (folder := str(Path(__file__).parent.parent / "examples")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def _tensors(tree: Any) -> Any:
    return pt.convert(tree, like=torch.empty(0))


def _runs(ours: Callable[..., Any], eager: Run, *args: Any) -> dict[str, Run]:
    return {
        "NumPy": partial(ours, *args),
        "NumPy, fuse": partial(pt.fuse(ours), *args),
        "NumPy, jit": partial(pt.jit(ours), *args),
        "torch tensors": partial(ours, *_tensors(args)),
        "torch eager": eager,
    }


def _gpt2() -> dict[str, Run]:
    forward, params = _example("gpt2").forward, torch_models.gpt2_params(DISTILGPT2)
    ids = np.random.default_rng(0).integers(DISTILGPT2["vocab_size"], size=(1, 256))
    eager = partial(torch_models.gpt2, _tensors(params), DISTILGPT2, _tensors(ids))
    runs = _runs(lambda params, ids: forward(params, DISTILGPT2, ids)[0], eager, params, ids)
    check_agreement("GPT-2", runs)
    return runs


def _resnet() -> dict[str, Run]:
    args = (
        torch_models.resnet_params(),
        np.random.default_rng(0).standard_normal((16, 3, 224, 224), np.float32),
    )
    runs = _runs(_example("resnet").forward, partial(torch_models.resnet, *_tensors(args)), *args)
    check_agreement("ResNet-18", runs)
    return runs


def _transformer() -> dict[str, Run]:
    """32 pairs of 32 words from 4,000; 3 and 3 layers of width 256; dropout, clipping and AdamW."""
    model, step, optimizer = _example("transformer"), _example("training").step, pt.optim.adamw(1e-4)
    params = model.new_params(pt.random.default_rng(0), 4000, 32, 256, 3)
    source, target = (np.random.default_rng(n).integers(1, 4000, size=(32, n)) for n in (32, 33))
    theirs = optree.tree_map(lambda x: torch.tensor(x, requires_grad=True), params)
    batch = _tensors((source, target))
    losses = {
        "ours": partial(model.loss, params, source, target),
        "torch": lambda: torch_models.transformer_loss(theirs, *batch, 0.0).detach(),
    }
    check_agreement("transformer", losses)

    def ours(params: Any, state: Any, source: Any, target: Any) -> Any:
        return step(
            model.loss, optimizer, params, state, source, target, pt.random.default_rng(0, like=source)
        )

    reference = torch.optim.AdamW(optree.tree_leaves(theirs), 1e-4)
    eager = partial(torch_models.transformer_step, theirs, reference, *batch, model.DROPOUT)
    return _runs(ours, eager, params, optimizer.init(params), source, target)


def _random_model(kind: str, sizes: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return one of transformers' models with random weights, and those as NumPy arrays."""
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    make = getattr(transformers, kind)
    model = make(make.config_class(**sizes)).eval().requires_grad_(False)
    return model, {name.removeprefix("model."): x.numpy().copy() for name, x in model.named_parameters()}


def _minilm(batch: int, length: int) -> dict[str, Run]:
    model, params = _random_model("BertModel", MINILM)
    ids, mask = (
        np.random.default_rng(0).integers(30_000, size=(batch, length)),
        np.ones((batch, length), bool),
    )
    forward, tensors = (
        partial(_example("embeddings").forward, layers=6, heads=12, eps=1e-12),
        _tensors((ids, mask)),
    )
    runs = _runs(forward, lambda: torch.nn.functional.normalize(model(*tensors)[0].sum(1)), params, ids, mask)
    check_agreement("MiniLM", runs)
    return runs


def decoding(ops: list[str]) -> None:
    """Time the 65th token, with room for 128. Each run reads all its weights from memory."""
    llama, (model, weights) = _example("llama"), _random_model("LlamaForCausalLM", SMOLLM2)
    config, ids = SMOLLM2 | {"rope_theta": 1e4}, torch.arange(65)[None]
    past = model(ids[:, :64]).past_key_values

    def eager() -> Any:
        logits = model(ids[:, 64:], past_key_values=past).logits[0, 0]
        past.crop(-1)
        return logits

    runs: dict[str, Run] = {"torch eager, float32": eager}
    for name, bits in {"float32": 32, "bfloat16": 16, "8 bits": 8, "4 bits": 4}.items():
        read = llama.reader({key: llama.compressed(x, bits) for key, x in weights.items()}, config, 128)
        for position in range(64):
            read(position, position)
        runs[f"NumPy, jit, {name}"] = partial(read, 64, 64)
        if bits == 32:
            check_agreement("SmolLM2", runs)
    times = medians(runs, seconds=0.2)
    rows = [[name, 1e3 * each, times["torch eager, float32"] / each] for name, each in times.items()]
    table("One token of SmolLM2-135M", ["way", "ms", "x torch"], rows)


#: Each model's title and its runs, by the name that ``--op`` takes.
MODELS: dict[str, tuple[str, Callable[[], dict[str, Run]]]] = {
    "gpt2": ("GPT-2, 256 tokens", _gpt2),
    "resnet": ("ResNet-18, batch 16", _resnet),
    "transformer": ("transformer, training step", _transformer),
    "minilm-query": ("MiniLM, 12 tokens", partial(_minilm, 1, 12)),
    "minilm-batch": ("MiniLM, 16 x 48 tokens", partial(_minilm, 16, 48)),
}


def whole(ops: list[str]) -> None:
    rows, heads = [], ["model"]
    for name, (title, make) in MODELS.items():
        if not ops or name in ops:
            *ours, eager = (times := medians(make(), rounds=3)).values()
            rows.append([title, *(1e3 * each for each in times.values()), *(eager / each for each in ours)])
            heads = ["model", *times, *(f"{way}: x torch" for way in list(times)[:-1])]
    table("Whole models, float32, in ms", heads, rows)


def _stepping(gradients: Any, params: Any) -> Run:
    """Each step takes the last one's results. Dropping them at once would time the allocator instead."""
    optimizer = pt.optim.adamw(1e-3)
    state = optimizer.init(params)

    def step() -> None:
        nonlocal params, state
        params, state = optimizer.update(gradients, state, params)

    return step


def optimizers(ops: list[str]) -> None:
    rows = []
    for count, shape in ((200, (16, 16)), (4, (2048, 1024))):
        params, gradients = map(
            list, np.random.default_rng(0).standard_normal((2, count, *shape), np.float32)
        )
        theirs = list(map(torch.tensor, params))
        for x, gradient in zip(theirs, gradients, strict=True):
            x.grad = torch.tensor(gradient)
        runs: dict[str, Run] = {
            "NumPy": _stepping(gradients, params),
            "torch tensors": _stepping(*_tensors((gradients, params))),
            "torch.optim": torch.optim.AdamW(theirs).step,
            "torch.optim, fused": torch.optim.AdamW(theirs, fused=True).step,
        }
        rows.append([f"{count} of {shape[0]} x {shape[1]}", *(1e3 * each for each in medians(runs).values())])
    table("A step of AdamW, float32, in ms", ["parameters", *runs], rows)
