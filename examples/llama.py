"""Ask a Llama-style model a question. One recording makes every token, and writes the cache in place."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import portensor as pt
from command_line import array_of, needs, new_parser, positive, run
from pretrained import config_of, file_of, weights_of

with needs("examples"):
    import ml_dtypes
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
#: What the forward pass takes for granted.
USUAL = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_type": "default"}

Params = dict[str, Any]


def next_logits(params: Params, cache: Params, token: Any, position: int, eps: float) -> Any:
    """Add a token, of shape (1,), to the cache, and return the logits of the one after it."""
    xp, (_, heads, _, size) = pt.array_namespace(token), cache["values"].shape
    cos, sin, seen = cache["cos"][position], cache["sin"][position], cache["positions"] <= position

    def dense(x: Any, name: str) -> Any:
        return pt.nn.linear(x, params[f"{name}.weight"])

    def norm(x: Any, name: str) -> Any:
        return pt.nn.rms_norm(x, params[f"{name}.weight"], eps=eps)

    def rotated(x: Any) -> Any:
        halves = xp.reshape(x, (heads, -1, 2, size // 2))
        return xp.reshape(halves * cos + xp.flip(halves, axis=2) * sin, (heads, -1, size))

    table = params["embed_tokens.weight"]
    x = xp.astype(pt.nn.embedding(token, table)[0, :], xp.float32)
    for layer, (keys, values) in enumerate(zip(cache["keys"], cache["values"], strict=True)):
        name = f"layers.{layer}"
        y = norm(x, f"{name}.input_layernorm")
        q, k, v = (dense(y, f"{name}.self_attn.{each}_proj") for each in "qkv")
        keys[:, :, position], values[:, position] = rotated(k)[:, 0], xp.reshape(v, (heads, size))
        # Shapes cannot vary, so every query meets the whole cache, and a mask hides what is still to come.
        scores = xp.where(seen, rotated(q) @ keys * size**-0.5, -np.inf)
        x = x + dense(xp.reshape(pt.nn.softmax(scores) @ values, (-1,)), f"{name}.self_attn.o_proj")
        y = norm(x, f"{name}.post_attention_layernorm")
        hidden = pt.nn.silu(dense(y, f"{name}.mlp.gate_proj")) * dense(y, f"{name}.mlp.up_proj")
        x = x + dense(hidden, f"{name}.mlp.down_proj")
    return pt.nn.linear(norm(x, "norm"), params.get("lm_head.weight", table))


step = pt.jit(next_logits)


def new_cache(config: dict[str, Any], context: int) -> Params:
    """Return room for each layer's keys and values, and the rotation of each position."""
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    stack, positions = (config["num_hidden_layers"], config["num_key_value_heads"]), np.arange(context)
    angles = positions[:, None, None] * config["rope_theta"] ** -(np.arange(0, size, 2) / size)
    return {
        "keys": np.zeros((*stack, size, context), "float32"),
        "values": np.zeros((*stack, context, size), "float32"),
        "cos": np.cos(angles).astype("float32"),
        "sin": (np.sin(angles) * [[-1], [1]]).astype("float32"),
        "positions": positions,
    }


def reader(params: Params, config: dict[str, Any], context: int) -> Callable[[int, int], Any]:
    """Return a function from a token and its position to the next logits, with a cache of its own."""
    like = params["norm.weight"]
    cache = pt.convert(new_cache(config, context), like=like)
    return lambda token, position: step(
        params, cache, pt.convert(np.asarray([token]), like=like), position, config["rms_norm_eps"]
    )


def generate(params: Params, config: dict[str, Any], prompt: list[int], count: int) -> Iterator[int]:
    """Yield the likeliest token, up to ``count`` times. The end of the answer stops it sooner."""
    read, token = reader(params, config, len(prompt) + count), prompt[-1]
    for position, earlier in enumerate(prompt[:-1]):
        read(earlier, position)
    for position in range(len(prompt) - 1, len(prompt) - 1 + count):
        token = int(read(token, position).argmax())
        if token in np.ravel(config["eos_token_id"]):
            return
        yield token


def compressed(x: Any, bits: int) -> Any:
    """Return a stored matrix in so many bits. Arithmetic on it stays float32."""
    xp = pt.array_namespace(x)
    if x.ndim == 1 or bits == 32:
        return xp.astype(x, xp.float32, copy=False)
    if bits == 16:
        return xp.astype(x, getattr(xp, "bfloat16", ml_dtypes.bfloat16), copy=False)
    # Only the limits are widened, so the matrix is never held in float32.
    q = pt.quantize.quantize(x, 8, axis=0) if bits == 8 else pt.quantize.quantize(x, 4, block=32)
    return pt.quantize.QuantizedArray(xp.astype(q.limits, xp.float32), q.codes, q.shape, bits, q.block)


def load(model: str, like: Any, bits: int = 32) -> tuple[Params, dict[str, Any]]:
    config = config_of(model)
    config |= config.get("rope_parameters") or {}
    unusual = config.get("rope_scaling") or any(config.get(name, x) != x for name, x in USUAL.items())
    if config.get("model_type") != "llama" or unusual:
        raise ValueError(f"{model} is not a Llama model with the usual settings, {USUAL}")
    # One layer at a time, so that the whole model is never held in float32.
    parts = [f"model.layers.{layer}." for layer in range(config["num_hidden_layers"])]
    return {
        name.removeprefix("model."): compressed(x, bits)
        for part in ("model.embed_tokens.", "lm_head.", *parts, "model.norm.")
        for name, x in weights_of(model, like, part, "float32" if bits == 32 else "stored").items()
    }, config


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__, ["numpy", "torch", "torch:cuda"])
    parser.add_argument("question", nargs="?", default="What is an array?", help="what to ask")
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--template", default=CHAT, help="the prompt, with {} for the question")
    parser.add_argument("--tokens", type=positive, default=100, help="the most in the answer")
    parser.add_argument("--bits", type=int, choices=[32, 16, 8, 4], default=32, help="16 is bfloat16")
    args = parser.parse_args(argv)
    params, config = load(args.model, array_of(args.backend), args.bits)
    tokenizer = Tokenizer.from_file(str(file_of(args.model, "tokenizer.json")))
    prompt = tokenizer.encode(args.template.replace("{}", args.question)).ids or [config["bos_token_id"]]
    if len(prompt) + args.tokens > (context := config["max_position_embeddings"]):
        raise ValueError(
            f"the prompt's {len(prompt)} tokens and {args.tokens} more do not fit the context of {context}; "
            "shorten the question or lower --tokens"
        )
    stream = DecodeStream(skip_special_tokens=True)
    for token in generate(params, config, prompt, args.tokens):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    run(main)
