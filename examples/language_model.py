"""Train a feed-forward language model, which predicts each word of a text from the few before it."""

import hashlib
import math
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import portensor as pt
import training
from command_line import array_of, new_parser, positive, run
from training import linear, new_linear

UNKNOWN, LINE_END = "<unk>", "</s>"


def new_params(rng: pt.random.Generator, words: int, context: int, width: int) -> dict[str, Any]:
    return {
        "embedding": rng.normal(0, 0.1, (words, width), "float32"),
        "hidden": new_linear(rng, context * width, 2 * width),
        "output": new_linear(rng, 2 * width, words),
    }


def forward(params: dict[str, Any], before: Any, rng: pt.random.Generator | None = None) -> Any:
    """Return the next word's logits, from ids of shape (batch, context). A generator turns dropout on."""
    x = pt.nn.embedding(before, params["embedding"])
    xp = pt.array_namespace(x)
    x = xp.tanh(linear(params["hidden"], xp.reshape(x, (x.shape[0], -1))))
    return linear(params["output"], x if rng is None else pt.nn.dropout(x, 0.2, rng=rng))


def loss(params: dict[str, Any], windows: Any, rng: pt.random.Generator | None = None) -> Any:
    return pt.nn.cross_entropy(forward(params, windows[:, :-1], rng), windows[:, -1])


def perplexity(params: dict[str, Any], windows: Any, like: Any) -> float:
    parts = pt.chunk(windows, -(-len(windows) // 1024))
    total = sum(float(loss(params, pt.convert(part, like=like))) * len(part) for part in parts)
    return math.exp(total / len(windows))


def read_words(path: Path, encoding: str) -> list[str]:
    """Return what stands between the spaces of a text, with a mark after each line."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding))
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"cannot read {path} as text ({error}); name its --encoding") from None
    return [word for line in text.splitlines() if line.split() for word in (*line.split(), LINE_END)]


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("text", type=Path, help="words with spaces between; the last tenth is held out")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text")
    parser.add_argument("--context", type=positive, default=4, help="how many words the model sees")
    parser.add_argument("--words", type=positive, default=5000, help="the most that it knows")
    parser.add_argument("--width", type=positive, default=64, help="of a word's vector")
    training.add_options(parser, steps=300)
    args = parser.parse_args(argv)
    words = read_words(args.text, args.encoding)
    if len(words) < 10:
        raise ValueError(f"{args.text} has {len(words)} words and line ends, and training needs at least 10")

    cut = len(words) * 9 // 10
    # Words that come only once count as unknown, so that the model learns to expect new ones.
    common = [word for word, count in Counter(words[:cut]).most_common(args.words) if count > 1]
    known = {word: number for number, word in enumerate(dict.fromkeys([UNKNOWN, LINE_END, *common]))}
    ids = np.asarray([known.get(word, 0) for word in [LINE_END] * args.context + words], "int32")
    windows = pt.sliding_window(ids, args.context + 1, 0)
    print(f"{cut} words to train on and {len(words) - cut} held out, with {len(known)} in the vocabulary")

    def draw_batch(rng: pt.random.Generator, size: int) -> tuple[Any]:
        return (windows[rng.integers(cut, size=size)],)

    params = new_params(pt.random.default_rng(args.seed), len(known), args.context, args.width)
    settings = {"text": hashlib.sha256(ids).hexdigest(), "vocabulary": list(known)}
    settings |= {"context": args.context, "width": args.width}
    params = training.train(loss, params, draw_batch, settings, args)
    counts = np.bincount(windows[:cut, -1], minlength=len(known)) + 1
    baseline = math.exp(-np.log(counts / counts.sum())[windows[cut:, -1]].mean())
    found = perplexity(params, windows[cut:], array_of(args.backend))
    print(
        f"held-out perplexity: {baseline:.2f} from the words' frequencies alone, and the model's {found:.2f}"
    )


if __name__ == "__main__":
    run(main)
