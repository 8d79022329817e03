"""The examples' models with random weights, and an optimiser's step, beside their rivals.

onnxruntime and llama.cpp are timed only if they are installed.
"""

import importlib
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optree
import torch

import portensor as pt
from portensor.targets.cpu.pool import thread_count

from . import jax_models, llama_cpp, torch_models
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
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
OURS = ("NumPy", "NumPy, fuse", "NumPy, jit", "torch tensors")


def _example(name: str) -> Any:
    """The examples are scripts, which import one another from their folder."""
    if (folder := str(Path(__file__).parent.parent / "examples")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)


def _tensors(tree: Any) -> Any:
    return pt.convert(tree, like=torch.empty(0))


def _ours(f: Callable[..., Any], *args: Any) -> dict[str, Run]:
    runs = [partial(way, *args) for way in (f, pt.fuse(f), pt.jit(f))] + [partial(f, *_tensors(args))]
    return dict(zip(OURS, runs, strict=True))


def _torch(f: Callable[..., Any], *args: Any) -> dict[str, Run]:
    ways = {"torch eager": f, "torch.compile": torch.compile(f, dynamic=False, fullgraph=True)}
    return {name: partial(way, *_tensors(args)) for name, way in ways.items()}


def _jax(f: Callable[..., Any], *args: Any) -> dict[str, Run]:
    jitted, arrays = jax.jit(f), jax.tree.map(jax.numpy.array, args)
    return {"jax.jit": lambda: jitted(*arrays).block_until_ready()}


def _gpt2() -> dict[str, Run]:
    forward, params = _example("gpt2").forward, torch_models.gpt2_params(DISTILGPT2)
    ids = np.random.default_rng(0).integers(DISTILGPT2["vocab_size"], size=(1, 256))
    runs = _ours(lambda params, ids: forward(params, DISTILGPT2, ids)[0], params, ids)
    runs |= _torch(lambda params, ids: torch_models.gpt2(params, DISTILGPT2, ids), params, ids)
    runs |= _jax(lambda params, ids: jax_models.gpt2(params, DISTILGPT2, ids), params, ids)
    check_agreement("GPT-2", runs)
    return runs


def _resnet() -> dict[str, Run]:
    images = np.random.default_rng(0).standard_normal((16, 3, 224, 224), np.float32)
    args = torch_models.resnet_params(), images
    runs = _ours(_example("resnet").forward, *args) | _torch(torch_models.resnet, *args)
    runs |= _jax(jax_models.resnet, *jax_models.channels_last(*args))
    check_agreement("ResNet-18", runs)
    return runs


def _torch_training(loss: Callable[..., Any], params: Any, batch: Any, dropout: float, rate: float) -> Run:
    params = optree.tree_map(lambda x: torch.tensor(x, requires_grad=True), params)
    optimizer = torch.optim.AdamW(optree.tree_leaves(params), rate, fused=True)
    return partial(torch_models.step, partial(loss, params, *_tensors(batch), dropout), optimizer)


def _jax_training(params: Any, batch: Any, dropout: float, rate: float) -> Run:
    state, batch = jax_models.new_state(params), jax.tree.map(jax.numpy.array, batch)

    def step() -> Any:
        nonlocal state
        value, state = jax.block_until_ready(jax_models.transformer_step(state, *batch, dropout, rate))
        return value

    return step


def _transformer() -> dict[str, Run]:
    """32 pairs of 32 words from 4,000; 3 and 3 layers of width 256; dropout, clipping and AdamW."""
    model, step, rate = _example("transformer"), _example("training").step, 1e-4
    params, optimizer = model.new_params(pt.random.default_rng(0), 4000, 32, 256, 3), pt.optim.adamw(rate)
    batch = [np.random.default_rng(n).integers(1, 4000, size=(32, n)) for n in (32, 33)]

    # Each library draws other masks, so they are compared without dropout: the loss before a step, and after.
    new = pt.jit(partial(step, model.loss, optimizer))(params, optimizer.init(params), *batch)[1]
    rivals = {
        "torch": _torch_training(torch_models.transformer_loss, params, batch, 0.0, rate),
        "JAX": _jax_training(params, batch, 0.0, rate),
    }
    for each in (params, new):
        check_agreement("transformer", {"ours": partial(model.loss, each, *batch)} | rivals)

    def ours(params: Any, state: Any, number: int, source: Any, target: Any) -> Any:
        rng = pt.random.default_rng(0, like=source).fold_in(number)  # so that no mask is a constant
        return step(model.loss, optimizer, params, state, source, target, rng)

    compiled = torch.compile(torch_models.transformer_loss, dynamic=False, fullgraph=True)
    return _ours(ours, params, optimizer.init(params), 1, *batch) | {
        "torch eager": _torch_training(torch_models.transformer_loss, params, batch, model.DROPOUT, rate),
        "torch.compile": _torch_training(compiled, params, batch, model.DROPOUT, rate),
        "jax.jit": _jax_training(params, batch, model.DROPOUT, rate),
    }


def _random_model(kind: str, sizes: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return one of transformers' models with random weights, and those as NumPy arrays."""
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    make = getattr(transformers, kind)
    model = make(make.config_class(**sizes)).eval().requires_grad_(False)
    return model, {name.removeprefix("model."): x.numpy().copy() for name, x in model.named_parameters()}


def _onnxruntime(ids: Any, mask: Any) -> Run:
    """Run the published float32 export of MiniLM, and pool its result in NumPy."""
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    path = _example("pretrained").file_of("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    inputs = {"input_ids": ids, "attention_mask": mask.astype("int64"), "token_type_ids": np.zeros_like(ids)}

    def run() -> Any:
        total = session.run(None, inputs)[0].sum(1)
        return total / np.linalg.norm(total, axis=-1, keepdims=True)

    return run


def _minilm(batch: int, length: int) -> dict[str, Run]:
    """Beside onnxruntime, all use the published weights, which are downloaded."""
    embeddings, (model, params) = _example("embeddings"), _random_model("BertModel", MINILM)
    ids = np.random.default_rng(0).integers(30_000, size=(batch, length))
    mask, rivals = np.ones((batch, length), bool), {}
    if find_spec("onnxruntime"):
        params = embeddings.load(embeddings.MODEL, ids)[0]
        model.load_state_dict(_tensors({name: params[name] for name in model.state_dict()}))
        rivals["onnxruntime"] = _onnxruntime(ids, mask)
    runs = _ours(partial(embeddings.forward, layers=6, heads=12, eps=1e-12), params, ids, mask)
    tensors = _tensors((ids, mask))
    runs |= {"torch eager": lambda: torch.nn.functional.normalize(model(*tensors)[0].sum(1))} | rivals
    check_agreement("MiniLM", runs)
    return runs


def _decoders(model: Any, weights: dict[str, Any], positions: range) -> dict[str, Run]:
    """Return runs that read the tokens at some positions one by one, and give the last logits."""
    llama, ids = _example("llama"), torch.arange(positions.stop)[None]
    past = model(ids[:, : positions.start])[1]  # Versions of transformers differ in their name for the cache.

    def eager() -> Any:
        logits = [model(ids[:, n : n + 1], None, None, past).logits[0, 0] for n in positions]
        past.crop(-len(positions))
        return logits[-1]

    def ours(read: Callable[[int, int], Any], positions: range) -> Any:
        for position in positions:
            logits = read(position, position)
        return logits

    runs: dict[str, Run] = {"torch eager, float32": eager}
    for name, bits in {"float32": 32, "bfloat16": 16, "8 bits": 8, "4 bits": 4}.items():
        params = {key: llama.compressed(x, bits) for key, x in weights.items()}
        read = llama.reader(params, SMOLLM2 | {"rope_theta": 1e4}, 128)
        ours(read, range(positions.start))
        runs[f"NumPy, jit, {name}"] = partial(ours, read, positions)
        if bits == 32:
            check_agreement("SmolLM2", runs)
    return runs


def decoding(ops: list[str]) -> None:
    """Time 16 tokens at a depth of about 64, with room for 128. Each reads all its weights from memory."""
    (model, weights), positions = _random_model("LlamaForCausalLM", SMOLLM2), range(56, 72)
    runs, formats = _decoders(model, weights, positions), llama_cpp.FORMATS * llama_cpp.is_installed()
    samples: dict[str, list[float]] = {name: [] for name in runs}
    theirs: dict[str, dict[bool, list[float]]] = {each: {False: [], True: []} for each in formats}
    with tempfile.TemporaryDirectory() as folder:
        for each in formats:
            llama_cpp.write(Path(folder, each), weights, SMOLLM2, each)
        for _ in range(3):
            for name, seconds in medians(runs, rounds=1).items():
                samples[name].append(seconds)
            for each in formats:
                for flash, new in llama_cpp.decoding_times(
                    Path(folder, each), positions, thread_count()
                ).items():
                    theirs[each][flash] += new
    times = {name: statistics.median(each) for name, each in samples.items()}
    cpp = {f"llama.cpp, {each}": min(map(statistics.median, theirs[each].values())) for each in formats}
    rivals = {"x torch": times["torch eager, float32"]}
    if cpp:
        rivals |= {"x llama.cpp in F32": cpp["llama.cpp, F32"], "x llama.cpp's best": min(cpp.values())}
    rows = [
        [name, 1e3 * each / len(positions), *(rival / each for rival in rivals.values())]
        for name, each in (times | cpp).items()
    ]
    table(f"One token of SmolLM2-135M, on {thread_count()} threads", ["way", "ms", *rivals], rows)


#: Each model's title and its runs, by the name that ``--op`` takes.
MODELS: dict[str, tuple[str, Callable[[], dict[str, Run]]]] = {
    "gpt2": ("GPT-2, 256 tokens", _gpt2),
    "resnet": ("ResNet-18, batch 16", _resnet),
    "transformer": ("transformer, training step", _transformer),
    "minilm-query": ("MiniLM, 12 tokens", partial(_minilm, 1, 12)),
    "minilm-batch": ("MiniLM, 16 x 48 tokens", partial(_minilm, 16, 48)),
}


def whole(ops: list[str]) -> None:
    tables: dict[tuple[str, ...], list[list[Any]]] = {}
    for name, (title, make) in MODELS.items():
        if not ops or name in ops:
            # onnxruntime's threads spin for longer than the others'.
            times = medians(make(), rounds=3, seconds=0.2, rest=0.1)
            fastest = min(each for way, each in times.items() if way not in OURS)
            ratios = [rival / times["NumPy, jit"] for rival in (times["torch eager"], fastest)]
            tables.setdefault(tuple(times), []).append([title, *(1e3 * x for x in times.values()), *ratios])
    for ways, rows in tables.items():
        table("Whole models, float32, in ms", ["model", *ways, "jit: x torch", "jit: x fastest rival"], rows)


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
