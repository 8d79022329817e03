"""Continue a text with GPT-2, using a key-value cache and top-k sampling."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import portensor as pt
from command_line import array_of, needs, new_parser, positive, run
from heads import join_heads, split_heads
from pretrained import config_of, file_of, weights_of

with needs("examples"):
    from tokenizers import Tokenizer

Params = dict[str, Any]
#: Each layer's keys and values for the tokens so far.
Cache = list[tuple[Any, Any]]
#: What the forward pass takes for granted.
USUAL = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def forward(
    params: Params, config: dict[str, Any], ids: Any, cache: Cache | None = None, only_last: bool = False
) -> tuple[Any, Cache]:
    """Return the logits for ids of shape (batch, length), which follow those in a cache, and a new cache."""

    def dense(x: Any, name: str) -> Any:  # GPT-2 stores these weights as (inputs, outputs).
        return pt.mul_and_shift(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        weight, bias = params[f"{name}.weight"], params[f"{name}.bias"]
        return pt.nn.layer_norm(x, weight, bias, eps=config["layer_norm_epsilon"])

    past = cache[0][0].shape[2] if cache else 0
    end = past + ids.shape[1]
    # is_causal would line the first new token up with the first cached one.
    mask = pt.convert(np.tri(end, dtype=bool)[past:], like=ids) if past and end > past + 1 else None
    x, new_cache = pt.nn.embedding(ids, params["wte.weight"]) + params["wpe.weight"][past:end, :], []
    for layer in range(config["n_layer"]):
        qkv = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        q, k, v = (split_heads(part, config["n_head"]) for part in pt.split(qkv, 3, axis=-1))
        if cache:
            k, v = (pt.concatenate(pair, axis=2) for pair in zip(cache[layer], (k, v), strict=True))
        new_cache.append((k, v))
        mixed = pt.nn.scaled_dot_product_attention(q, k, v, mask, is_causal=not past)
        x = x + dense(join_heads(mixed), f"h.{layer}.attn.c_proj")
        hidden = pt.nn.gelu(dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"h.{layer}.mlp.c_proj")
    x = norm(x[:, -1:, :] if only_last else x, "ln_f")
    return pt.nn.linear(x, params.get("lm_head.weight", params["wte.weight"])), new_cache


def generate(
    params: Params,
    config: dict[str, Any],
    prompt: list[int],
    count: int,
    k: int,
    temperature: float,
    seed: int,
) -> Iterator[int]:
    """Draw up to ``count`` tokens, each from the ``k`` likeliest. The end of the text stops it sooner."""
    like, rng, ids, cache = params["ln_f.bias"], pt.random.default_rng(seed), prompt, None
    for _ in range(count):
        given = pt.convert(np.asarray([ids], "int32"), like=like)
        logits, cache = forward(params, config, given, cache, only_last=True)
        # Without this, Dask would run the model on all the earlier tokens again at every step.
        best, cache = pt.compute((pt.top_k(logits[0, -1, :], min(k, logits.shape[-1])), cache))
        (scores, tokens), cache = pt.to_numpy(best), pt.convert(cache, like=like)
        ids = [int(tokens[rng.categorical(scores / temperature)])]
        if ids[0] == config["eos_token_id"]:
            return
        yield ids[0]


def load(model: str, like: Any) -> tuple[Params, dict[str, Any]]:
    config = config_of(model)
    if config.get("model_type") != "gpt2" or any(config.get(name, x) != x for name, x in USUAL.items()):
        raise ValueError(f"{model} is not a GPT-2 model with the usual settings, {USUAL}")
    return {name.removeprefix("transformer."): x for name, x in weights_of(model, like).items()}, config


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("prompt", nargs="?", default="The best thing about arrays is", help="the text so far")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--tokens", type=positive, default=30, help="the most to add")
    parser.add_argument("--top-k", type=positive, default=40, help="1 always takes the likeliest")
    parser.add_argument("--temperature", type=float, default=0.8, help="higher is more random")
    parser.add_argument("--seed", type=int, default=0, help="for the draws")
    args = parser.parse_args(argv)
    if not args.temperature > 0:
        parser.error("--temperature must be above 0; for no randomness, use --top-k 1")
    params, config = load(args.model, array_of(args.backend))
    tokenizer = Tokenizer.from_file(str(file_of(args.model, "tokenizer.json")))
    prompt, context = tokenizer.encode(args.prompt).ids or [config["bos_token_id"]], config["n_positions"]
    if len(prompt) + args.tokens > context:
        raise ValueError(
            f"the prompt's {len(prompt)} tokens and {args.tokens} more do not fit the context of {context}; "
            "shorten the prompt or lower --tokens"
        )
    new = generate(params, config, prompt, args.tokens, args.top_k, args.temperature, args.seed)
    print(tokenizer.decode([*prompt, *new]))


if __name__ == "__main__":
    run(main)
