"""Train an encoder-decoder transformer to put numbers from English into German, and decode by beam search."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import portensor as pt
import training
from command_line import array_of, new_parser, positive, run
from heads import join_heads, split_heads
from number_words import END, PAD, START, WORDS, decoded, encoded, english, german
from training import linear, new_linear

Params = dict[str, Any]
Rng = pt.random.Generator | None
HEADS, DROPOUT, SMOOTHING = 4, 0.1, 0.1
#: Enough for any number below a million.
LENGTH = 13
#: Training never sees a number that leaves a remainder of 36 on division by this.
HELD_OUT = 37


def new_params(rng: pt.random.Generator, words: int, length: int, width: int, layers: int) -> Params:
    def norm() -> Params:
        return {"weight": np.ones(width, "float32"), "bias": np.zeros(width, "float32")}

    def attention() -> Params:
        return {"norm": norm()} | {name: new_linear(rng, width, width) for name in ("q", "k", "v", "out")}

    def layer(*kinds: str) -> Params:
        mlp = {"up": new_linear(rng, width, 4 * width), "down": new_linear(rng, 4 * width, width)}
        return {kind: attention() for kind in kinds} | {"mlp": {"norm": norm()} | mlp}

    return {
        "words": rng.normal(0, width**-0.5, (words, width), "float32"),
        "positions": rng.normal(0, 1, (length, width), "float32"),
        "encoder": {"layers": [layer("self") for _ in range(layers)], "norm": norm()},
        "decoder": {"layers": [layer("self", "cross") for _ in range(layers)], "norm": norm()},
    }


def _norm(p: Params, x: Any) -> Any:
    return pt.nn.layer_norm(x, p["norm"]["weight"], p["norm"]["bias"])


def _attention(p: Params, x: Any, memory: Any, mask: Any) -> Any:
    """Attend to the memory, or if there is none, to ``x``. With no mask, attend to no later position."""
    x = _norm(p, x)
    memory = x if memory is None else memory
    q, k, v = (split_heads(linear(p[name], y), HEADS) for name, y in (("q", x), ("k", memory), ("v", memory)))
    return linear(
        p["out"], join_heads(pt.nn.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None))
    )


def _stack(params: Params, ids: Any, memory: Any, mask: Any, rng: Rng) -> Any:
    """Run the decoder, or with no memory, the encoder. A generator turns dropout on."""

    def dropped(x: Any) -> Any:
        return x if rng is None else pt.nn.dropout(x, DROPOUT, rng=rng)

    table, stack = params["words"], params["encoder" if memory is None else "decoder"]
    x = pt.nn.embedding(ids, table) * math.sqrt(table.shape[1]) + params["positions"][: ids.shape[1], :]
    for p in stack["layers"]:
        x = x + dropped(_attention(p["self"], x, None, mask if memory is None else None))
        if memory is not None:
            x = x + dropped(_attention(p["cross"], x, memory, mask))
        x = x + dropped(linear(p["mlp"]["down"], pt.nn.relu(linear(p["mlp"]["up"], _norm(p["mlp"], x)))))
    return _norm(stack, x)


def encode(params: Params, source: Any, rng: Rng = None) -> tuple[Any, Any]:
    """Return the memory of some sentences, and the mask that leaves out its padding."""
    mask = (source != PAD)[:, None, None, :]
    return _stack(params, source, None, mask, rng), mask


def decode(params: Params, target: Any, memory: Any, mask: Any, rng: Rng = None) -> Any:
    """Return the logits of the word after each of the target's."""
    return pt.nn.linear(_stack(params, target, memory, mask, rng), params["words"])


def loss(params: Params, source: Any, target: Any, rng: Rng = None) -> Any:
    logits = decode(params, target[:, :-1], *encode(params, source, rng), rng)
    return pt.nn.cross_entropy(logits, target[:, 1:], ignore_index=PAD, label_smoothing=SMOOTHING, axis=-1)


def beam_search(next_scores: Callable[[Any], Any], count: int, beam: int, length: int) -> Any:
    """Return the likeliest ids that are found for each of ``count`` sentences, in NumPy.

    ``next_scores`` takes ``beam`` rows of ids for each sentence, and gives the next word's log probabilities.
    """
    ids, totals = np.full((count, beam, 1), START, "int32"), np.full((count, beam), -np.inf)
    totals[:, 0] = 0  # The rows start out equal, so only one of them counts.
    while ids.shape[2] < length and not (ended := (ids == END).any(axis=2))[:, 0].all():
        scores = next_scores(ids.reshape(count * beam, -1)).reshape(count, beam, -1)
        words = scores.shape[2]
        scores = np.where(ended[..., None], np.where(np.arange(words) == PAD, 0, -np.inf), scores)
        totals, best = pt.top_k((totals[..., None] + scores).reshape(count, -1), beam)
        rows, chosen = divmod(best[..., None].astype("int32"), words)
        ids = np.concatenate([np.take_along_axis(ids, rows, axis=1), chosen], axis=2)
    return ids[:, 0]


def translate(params: Params, sentences: list[list[str]], beam: int, like: Any) -> list[list[str]]:
    source = pt.convert(encoded(sentences).repeat(beam, axis=0), like=like)
    memory, mask = pt.convert(pt.compute(encode(params, source)), like=like)

    def next_scores(ids: Any) -> Any:
        logits = decode(params, pt.convert(ids, like=like), memory, mask)
        return pt.to_numpy(pt.nn.log_softmax(logits[:, -1, :]))

    return [decoded(ids) for ids in beam_search(next_scores, len(sentences), beam, LENGTH)]


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="to translate after training")
    parser.add_argument("--digits", type=int, choices=range(2, 7), default=6, help="the most in a number")
    parser.add_argument("--head-size", type=positive, default=16, help=f"the width is {HEADS} times this")
    parser.add_argument("--layers", type=positive, default=2, help="in the encoder, and in the decoder")
    parser.add_argument("--beam", type=positive, default=4, help="1 is greedy search")
    training.add_options(parser, steps=400)
    args = parser.parse_args(argv)
    limit = 10**args.digits
    if not all(0 <= number < limit for number in args.numbers):
        parser.error(f"the numbers must be from 0 to {limit - 1}")

    def draw_batch(rng: pt.random.Generator, size: int) -> tuple[Any, Any]:
        numbers = rng.integers(limit, size=size) // 10 ** rng.integers(args.digits - 1, size=size)
        numbers -= numbers % HELD_OUT == HELD_OUT - 1
        return encoded(list(map(english, numbers))), encoded(list(map(german, numbers)))

    rng, settings = pt.random.default_rng(args.seed), {"digits": args.digits, "layers": args.layers}
    params = new_params(rng, len(WORDS), LENGTH, HEADS * args.head_size, args.layers)
    params = training.train(loss, params, draw_batch, settings | {"head size": args.head_size}, args)

    unseen = rng.permutation(np.arange(HELD_OUT - 1, limit, HELD_OUT))[:100].tolist()
    numbers = args.numbers + unseen
    found = translate(params, list(map(english, numbers)), args.beam, array_of(args.backend))
    for number, words in list(zip(numbers, found, strict=True))[: len(args.numbers) or 3]:
        print(f"{' '.join(english(number))} -> {' '.join(words)}")
    right = sum(words == german(number) for number, words in zip(unseen, found[-len(unseen) :], strict=True))
    print(f"{right} of {len(unseen)} unseen numbers are translated exactly")


if __name__ == "__main__":
    run(main)
