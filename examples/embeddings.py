"""Rank sentences by how near they are in meaning to a query, with a BERT-style encoder."""

from typing import Any

import numpy as np

import portensor as pt
from command_line import array_of, needs, new_parser, run
from heads import join_heads, split_heads
from pretrained import config_of, file_of, weights_of

with needs("examples"):
    from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
#: What the forward pass takes for granted.
USUAL = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
#: Each shape is recorded once, so lengths are padded to a multiple of this.
PADDING = 4
#: The most tokens of a sentence that are read, as in sentence-transformers.
LONGEST = 256

Params = dict[str, Any]


def forward(params: Params, ids: Any, mask: Any, layers: int, heads: int, eps: float) -> Any:
    """Return a unit vector for each row of ids. The mask is False for padding."""
    xp = pt.array_namespace(ids)

    def dense(x: Any, name: str) -> Any:
        return pt.nn.linear(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        weight, bias = params[f"{name}.LayerNorm.weight"], params[f"{name}.LayerNorm.bias"]
        return pt.nn.layer_norm(x, weight, bias, eps=eps)

    words, places, kinds = (
        params[f"embeddings.{each}_embeddings.weight"] for each in ("word", "position", "token_type")
    )
    x = norm(pt.nn.embedding(ids, words) + places[: ids.shape[1], :] + kinds[0, :], "embeddings")
    for layer in range(layers):
        name = f"encoder.layer.{layer}"
        q, k, v = (
            split_heads(dense(x, f"{name}.attention.self.{each}"), heads)
            for each in ("query", "key", "value")
        )
        mixed = join_heads(pt.nn.scaled_dot_product_attention(q, k, v, mask[:, None, None, :]))
        x = norm(x + dense(mixed, f"{name}.attention.output.dense"), f"{name}.attention.output")
        hidden = pt.nn.gelu(dense(x, f"{name}.intermediate.dense"))
        x = norm(x + dense(hidden, f"{name}.output.dense"), f"{name}.output")
    total = xp.sum(xp.where(mask[:, :, None], x, 0.0), axis=1)
    return total / xp.linalg.vector_norm(total, axis=-1, keepdims=True)


encode = pt.jit(forward)


def embed(params: Params, config: dict[str, Any], tokenizer: Tokenizer, sentences: list[str]) -> Any:
    """Return a unit vector for each sentence."""
    tokenizer.enable_truncation(min(LONGEST, config["max_position_embeddings"] // PADDING * PADDING))
    tokenizer.enable_padding(pad_to_multiple_of=PADDING)
    rows = tokenizer.encode_batch(sentences)
    batch = (
        np.asarray([row.ids for row in rows], "int32"),
        np.asarray([row.attention_mask for row in rows], bool),
    )
    ids, mask = pt.convert(batch, like=params["embeddings.LayerNorm.bias"])
    sizes = config["num_hidden_layers"], config["num_attention_heads"]
    return encode(params, ids, mask, *sizes, config["layer_norm_eps"])


def load(model: str, like: Any) -> tuple[Params, dict[str, Any], Tokenizer]:
    config = config_of(model)
    if config.get("model_type") != "bert" or any(config.get(name, x) != x for name, x in USUAL.items()):
        raise ValueError(f"{model} is not a BERT model with the usual settings, {USUAL}")
    params = {name.removeprefix("bert."): x for name, x in weights_of(model, like).items()}
    return params, config, Tokenizer.from_file(str(file_of(model, "tokenizer.json")))


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("query", help="what to look for")
    parser.add_argument("sentences", nargs="+", help="what to look among")
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    args = parser.parse_args(argv)
    vectors = pt.to_numpy(embed(*load(args.model, array_of(args.backend)), [args.query, *args.sentences]))
    for cosine, sentence in sorted(zip(vectors[1:] @ vectors[0], args.sentences, strict=True), reverse=True):
        print(f"{cosine:6.3f}  {sentence}")


if __name__ == "__main__":
    run(main)
