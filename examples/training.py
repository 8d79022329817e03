"""One step of training, and a loop that saves and resumes."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import portensor as pt
from command_line import array_of, positive


def add_options(parser: argparse.ArgumentParser, steps: int) -> None:
    parser.add_argument("--steps", type=positive, default=steps, help="in all, counting earlier runs'")
    parser.add_argument("--batch", type=positive, default=64, help="examples in a step")
    parser.add_argument("--rate", type=float, default=0.005, help="the highest learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the weights, the batches and dropout")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from if it exists")
    parser.add_argument("--every", type=positive, default=100, help="steps between reports and saves")


def new_linear(rng: pt.random.Generator, inputs: int, outputs: int) -> dict[str, Any]:
    weight = pt.random.xavier_uniform(rng, (outputs, inputs), dtype="float32")
    return {"weight": weight, "bias": pt.array_namespace(weight).zeros_like(weight[:, 0])}


def linear(layer: dict[str, Any], x: Any) -> Any:
    return pt.nn.linear(x, layer["weight"], layer["bias"])


def step(
    loss: Callable[..., Any], optimizer: pt.optim.Optimizer, params: Any, state: Any, *batch: Any
) -> tuple[Any, Any, Any]:
    """Return the value of ``loss(params, *batch)``, the new parameters and the new state."""
    value, gradients = pt.value_and_grad(loss)(params, *batch)
    gradients, _ = pt.optim.clip_by_global_norm(gradients, 1.0)
    return value, *optimizer.update(gradients, state, params)


def _resumed(path: Path, settings: dict[str, Any], like: Any) -> tuple[Any, Any]:
    saved = pt.io.load(path, like=like)
    if not isinstance(saved, dict) or saved.keys() != {"params", "state", "settings"}:
        raise ValueError(f"{path} is not a checkpoint of this program")
    if changed := [name for name in settings if saved["settings"].get(name) != settings[name]]:
        raise ValueError(f"{path} is from a run with another {', '.join(changed)}; use a new --checkpoint")
    print(f"resuming after step {saved['state']['step']}")
    return saved["params"], saved["state"]


def train(
    loss: Callable[..., Any],
    params: Any,
    draw_batch: Callable[[pt.random.Generator, int], tuple[Any, ...]],
    settings: dict[str, Any],
    args: argparse.Namespace,
) -> Any:
    """Descend ``loss(params, *batch, rng)``, and return the parameters.

    A step's random numbers follow from the seed and the step's number, so a run that resumes ends where one
    that never stopped does. ``settings`` is whatever else must stay the same for that.
    """
    like, settings = (
        array_of(args.backend),
        settings | {key: vars(args)[key] for key in ("batch", "rate", "seed")},
    )
    optimizer = pt.optim.adamw(pt.optim.inverse_sqrt_schedule(args.rate, 50), b2=0.98, weight_decay=0.01)
    params, state = pt.convert((params, optimizer.init(params)), like=like)
    if args.checkpoint and args.checkpoint.exists():
        params, state = _resumed(args.checkpoint, settings, like)
    elif args.checkpoint:
        args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    noise = pt.random.default_rng([args.seed, 0, 1], like=like)

    @pt.jit
    def advance(params: Any, state: Any, number: int, *batch: Any) -> tuple[Any, Any, Any]:
        return step(loss, optimizer, params, state, *batch, noise.fold_in(number))

    for number in range(state["step"] + 1, args.steps + 1):
        batch = pt.convert(draw_batch(pt.random.default_rng([args.seed, number, 0]), args.batch), like=like)
        # On Dask a step is one lazy graph, and the next starts from its values.
        value, *new = pt.compute(advance(params, state, number, *batch))
        params, state = pt.convert(new, like=like)
        state["step"] = number  # jax.jit returns it as an array.
        if not math.isfinite(value):
            raise ValueError(f"the loss is {float(value)} at step {number}; try a lower --rate")
        if number % args.every == 0 or number == args.steps:
            print(f"step {number}: loss {float(value):.4f}", flush=True)
            if args.checkpoint:
                pt.io.save(args.checkpoint, {"params": params, "state": state, "settings": settings})
    return params
