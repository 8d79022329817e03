"""The examples' models as one would write them in JAX, on the same parameters."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Params = dict[str, Any]


def _layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * weight + bias


def gpt2(p: Params, config: dict[str, Any], ids: Any) -> Any:
    def dense(x: Any, name: str) -> Any:
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        return _layer_norm(x, p[f"{name}.weight"], p[f"{name}.bias"])

    x = p["wte.weight"][ids] + p["wpe.weight"][: ids.shape[1]]
    for name in [f"h.{layer}" for layer in range(config["n_layer"])]:
        qkv = dense(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn")
        heads = jnp.split(qkv.reshape(*ids.shape, 3 * config["n_head"], -1), 3, axis=2)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True)
        x = x + dense(mixed.reshape(x.shape), f"{name}.attn.c_proj")
        hidden = jax.nn.gelu(dense(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"), approximate=True)
        x = x + dense(hidden, f"{name}.mlp.c_proj")
    return norm(x, "ln_f") @ p["wte.weight"].T


def channels_last(p: Params, images: Any) -> tuple[Params, Any]:
    """Return ResNet's arguments in the layouts that JAX's libraries use, HWIO and NHWC."""
    filters = {name: x.transpose(2, 3, 1, 0) for name, x in p.items() if x.ndim == 4}
    return p | filters, images.transpose(0, 2, 3, 1)


def resnet(p: Params, x: Any) -> Any:
    def conv_norm(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        weight = p[f"{conv}.weight"]
        padding, layouts = [(len(weight) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, weight, (stride, stride), padding, dimension_numbers=layouts)
        scale = p[f"{norm}.weight"] * lax.rsqrt(p[f"{norm}.running_var"] + 1e-5)
        return (x - p[f"{norm}.running_mean"]) * scale + p[f"{norm}.bias"]

    x = jax.nn.relu(conv_norm(x, "conv1", "bn1", 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    for name in [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]:
        stride = 2 if name in ("layer2.0", "layer3.0", "layer4.0") else 1
        y = jax.nn.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        if stride == 2:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = jax.nn.relu(x + conv_norm(y, f"{name}.conv2", f"{name}.bn2"))
    return x.mean((1, 2)) @ p["fc.weight"].T + p["fc.bias"]


def transformer_loss(p: Params, source: Any, target: Any, dropout: float, key: Any) -> Any:
    keys = iter(jax.random.split(key, 2 * len(p["encoder"]["layers"]) + 3 * len(p["decoder"]["layers"])))

    def dropped(x: Any) -> Any:
        return jnp.where(jax.random.bernoulli(next(keys), 1 - dropout, x.shape), x / (1 - dropout), 0)

    def dense(p: Params, x: Any) -> Any:
        return x @ p["weight"].T + p["bias"]

    def embedded(ids: Any) -> Any:
        return p["words"][ids] * math.sqrt(p["words"].shape[1]) + p["positions"][: ids.shape[1]]

    def attend(p: Params, x: Any, memory: Any = None, **masking: Any) -> Any:
        y = _layer_norm(x, **p["norm"])
        inputs = {"q": y} | dict.fromkeys("kv", y if memory is None else memory)
        heads = [dense(p[name], z).reshape(*z.shape[:2], 4, -1) for name, z in inputs.items()]
        return x + dropped(dense(p["out"], jax.nn.dot_product_attention(*heads, **masking).reshape(x.shape)))

    def mlp(p: Params, x: Any) -> Any:
        return x + dropped(dense(p["down"], jax.nn.relu(dense(p["up"], _layer_norm(x, **p["norm"])))))

    mask, memory, x = (source != 0)[:, None, None], embedded(source), embedded(target[:, :-1])
    for layer in p["encoder"]["layers"]:
        memory = mlp(layer["mlp"], attend(layer["self"], memory, mask=mask))
    memory = _layer_norm(memory, **p["encoder"]["norm"])
    for layer in p["decoder"]["layers"]:
        x = attend(layer["self"], x, is_causal=True)
        x = mlp(layer["mlp"], attend(layer["cross"], x, memory, mask=mask))
    scores, labels = jax.nn.log_softmax(_layer_norm(x, **p["decoder"]["norm"]) @ p["words"].T), target[:, 1:]
    right = jnp.take_along_axis(scores, labels[..., None], axis=-1)[..., 0]
    return -jnp.mean(0.9 * right + 0.1 * scores.mean(-1), where=labels != 0)


def new_state(p: Params) -> Params:
    """Return the parameters, AdamW's moments and the count of steps."""
    moments = {name: jax.tree.map(jnp.zeros_like, p) for name in ("mean", "square")}
    return {"params": jax.tree.map(jnp.array, p), "count": jnp.zeros((), jnp.int32), **moments}


@partial(jax.jit, static_argnames=("dropout", "rate"), donate_argnames="state")
def transformer_step(state: Params, source: Any, target: Any, dropout: float, rate: float) -> Any:
    """Return the loss and the next state, after clipping and AdamW with torch's defaults."""
    count = state["count"] + 1
    key = jax.random.fold_in(jax.random.key(0), count)
    value, gradients = jax.value_and_grad(transformer_loss)(state["params"], source, target, dropout, key)
    scale = 1 / jnp.maximum(1, jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(gradients))))
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * scale * g, state["mean"], gradients)
    square = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * (scale * g) ** 2, state["square"], gradients)

    def updated(x: Any, m: Any, s: Any) -> Any:
        return x - rate * (m / (1 - 0.9**count) / (jnp.sqrt(s / (1 - 0.999**count)) + 1e-8) + 0.01 * x)

    params = jax.tree.map(updated, state["params"], mean, square)
    return value, {"params": params, "count": count, "mean": mean, "square": square}
