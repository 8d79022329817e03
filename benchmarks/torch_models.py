"""The examples' models in plain torch, on the same parameters. The tests check ours against them too."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

Params = dict[str, Any]


def gpt2_params(config: dict[str, Any]) -> Params:
    """Return random NumPy weights, under GPT-2's names."""
    rng, width = np.random.default_rng(0), config["n_embd"]
    shapes = {"wte.weight": (config["vocab_size"], width), "wpe.weight": (config["n_positions"], width)}
    layers = {"ln_f": (width,)}
    for layer in range(config["n_layer"]):
        sizes = {"ln_1": [1], "attn.c_attn": [1, 3], "attn.c_proj": [1, 1]}
        sizes |= {"ln_2": [1], "mlp.c_fc": [1, 4], "mlp.c_proj": [4, 1]}
        layers |= {f"h.{layer}.{name}": tuple(n * width for n in each) for name, each in sizes.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {
        name: rng.standard_normal(shape, np.float32) * 0.02 + ("ln_" in name and "weight" in name)
        for name, shape in shapes.items()
    }


def gpt2(p: Params, config: dict[str, Any], ids: Any) -> Any:
    def dense(x: Any, name: str) -> Any:
        return F.linear(x, p[f"{name}.weight"].T, p[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return F.layer_norm(x, x.shape[-1:], p[f"{name}.weight"], p[f"{name}.bias"])

    x = F.embedding(ids, p["wte.weight"]) + p["wpe.weight"][: ids.shape[1]]
    for name in [f"h.{layer}" for layer in range(config["n_layer"])]:
        qkv = dense(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn").unflatten(-1, (3, config["n_head"], -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + dense(mixed.transpose(1, 2).flatten(2), f"{name}.attn.c_proj")
        hidden = F.gelu(dense(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"{name}.mlp.c_proj")
    return F.linear(norm(x, "ln_f"), p["wte.weight"])


def resnet_params(width: int = 64, classes: int = 1000) -> Params:
    """Return random NumPy weights for ResNet-18, under timm's names."""
    rng, p = np.random.default_rng(0), {}

    def add(conv: str, norm: str, inputs: int, outputs: int, size: int) -> None:
        p[f"{conv}.weight"] = rng.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))
        for name, middle in {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}.items():
            p[f"{norm}.{name}"] = rng.normal(middle, 0.1, outputs)

    add("conv1", "bn1", 3, width, 7)
    inputs = width
    for stage in range(4):
        outputs = width << stage
        for name in (f"layer{stage + 1}.0", f"layer{stage + 1}.1"):
            add(f"{name}.conv1", f"{name}.bn1", inputs, outputs, 3)
            add(f"{name}.conv2", f"{name}.bn2", outputs, outputs, 3)
            if inputs != outputs:
                add(f"{name}.downsample.0", f"{name}.downsample.1", inputs, outputs, 1)
            inputs = outputs
    p |= {"fc.weight": rng.normal(0, inputs**-0.5, (classes, inputs)), "fc.bias": rng.normal(size=classes)}
    return {name: x.astype(np.float32) for name, x in p.items()}


def resnet(p: Params, x: Any) -> Any:
    def norm(x: Any, name: str) -> Any:
        return F.batch_norm(
            x, *[p[f"{name}.{each}"] for each in ("running_mean", "running_var", "weight", "bias")]
        )

    x = F.max_pool2d(norm(F.conv2d(x, p["conv1.weight"], None, 2, 3), "bn1").relu_(), 3, 2, 1)
    for name in [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]:
        stride = 2 if name in ("layer2.0", "layer3.0", "layer4.0") else 1
        y = norm(F.conv2d(x, p[f"{name}.conv1.weight"], None, stride, 1), f"{name}.bn1").relu_()
        y = norm(F.conv2d(y, p[f"{name}.conv2.weight"], None, 1, 1), f"{name}.bn2")
        if stride == 2:
            x = norm(F.conv2d(x, p[f"{name}.downsample.0.weight"], None, 2), f"{name}.downsample.1")
        x = y.add_(x).relu_()
    return F.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"])


def transformer_loss(p: Params, source: Any, target: Any, dropout: float) -> Any:
    def norm(p: Params, x: Any) -> Any:
        return F.layer_norm(x, x.shape[-1:], **p["norm"])

    def embedded(ids: Any) -> Any:
        return F.embedding(ids, p["words"]) * math.sqrt(p["words"].shape[1]) + p["positions"][: ids.shape[1]]

    def attend(p: Params, x: Any, memory: Any = None, **masking: Any) -> Any:
        y = norm(p, x)
        inputs = {"q": y} | dict.fromkeys("kv", y if memory is None else memory)
        heads = [F.linear(z, **p[name]).unflatten(-1, (4, -1)).transpose(1, 2) for name, z in inputs.items()]
        mixed = F.scaled_dot_product_attention(*heads, **masking).transpose(1, 2).flatten(2)
        return x + F.dropout(F.linear(mixed, **p["out"]), dropout)

    def mlp(p: Params, x: Any) -> Any:
        return x + F.dropout(F.linear(F.linear(norm(p, x), **p["up"]).relu(), **p["down"]), dropout)

    mask, memory, x = (source != 0)[:, None, None], embedded(source), embedded(target[:, :-1])
    for layer in p["encoder"]["layers"]:
        memory = mlp(layer["mlp"], attend(layer["self"], memory, attn_mask=mask))
    memory = norm(p["encoder"], memory)
    for layer in p["decoder"]["layers"]:
        x = attend(layer["self"], x, is_causal=True)
        x = mlp(layer["mlp"], attend(layer["cross"], x, memory, attn_mask=mask))
    logits = F.linear(norm(p["decoder"], x), p["words"]).flatten(0, 1)
    return F.cross_entropy(logits, target[:, 1:].flatten().long(), ignore_index=0, label_smoothing=0.1)


def step(loss: Callable[[], Any], optimizer: Any) -> Any:
    optimizer.zero_grad()
    value = loss()
    value.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    return value.detach()
