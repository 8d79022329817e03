"""The decoder and the sentence encoder agree with transformers, on tiny random weights."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from numpy.testing import assert_allclose

import embeddings
import llama
import portensor as pt
from command_line import array_of
from portensor.replay import groups
from portensor.transforms.jit import Jitted

LETTERS = "abcdefghijklmnopqrstuvwxyz. "
SIZES = {"vocab_size": 28, "num_hidden_layers": 2, "max_position_embeddings": 16, "num_attention_heads": 4}


def _saved(kind, config, folder):
    """Return a model of letters, and the folder that transformers saved it in."""
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for x in model.parameters():
        x.add_(torch.randn_like(x) * 0.2)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(LETTERS)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, str(folder)


def _tiny_llama(folder, tied=False):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_key_value_heads": 2, "eos_token_id": 26}
    config = transformers.LlamaConfig(**SIZES, **sizes, tie_word_embeddings=tied)
    return _saved(transformers.LlamaForCausalLM, config, folder)


@pytest.mark.parametrize(
    ("backend", "bits", "tied"),
    [
        ("numpy", 32, False),
        ("numpy", 16, True),
        ("numpy", 8, False),
        ("numpy", 4, True),
        ("torch", 16, False),
        ("torch", 4, True),
    ],
)
def test_llama_gives_the_logits_of_transformers_from_one_recording(
    tmp_path, monkeypatch, backend, bits, tied
):
    model, folder = _tiny_llama(tmp_path, tied)
    params, config = llama.load(folder, array_of(backend), bits)
    for name, x in model.named_parameters():
        ours = params[name.removeprefix("model.")]
        rounded = pt.quantize.dequantize(ours) if bits < 16 and x.ndim == 2 else ours
        rounded = torch.tensor(pt.to_numpy(rounded).astype("float32"))
        assert_allclose(rounded, x, atol=float(x.abs().max()) * {32: 0, 16: 2**-8, 8: 0.004, 4: 0.072}[bits])
        x.copy_(rounded)
    ids, read = [3, 27, 0, 9, 9, 14, 2], llama.reader(params, config, 9)
    logits = [pt.to_numpy(read(ids[0], 0))]
    with monkeypatch.context() as patched:
        patched.setattr(Jitted, "_record", None)
        logits += [pt.to_numpy(read(token, position)) for position, token in enumerate(ids[1:], 1)]
    assert_allclose(logits, model(torch.tensor([ids])).logits[0], atol=1e-4)
    with pytest.raises(IndexError):
        read(0, 9)


def test_llama_quantizes_a_bfloat16_checkpoint_without_widening_it(tmp_path):
    model, folder = _tiny_llama(tmp_path, tied=True)
    model.resize_token_embeddings(1 << 16, mean_resizing=False)
    model.bfloat16().save_pretrained(folder)
    table = model.model.embed_tokens.weight.detach().float().numpy()
    llama.load(folder, table, 4)  # Compiling takes memory too.
    tracemalloc.start()
    ours = llama.load(folder, table, 4)[0]["embed_tokens.weight"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes
    assert_allclose(pt.quantize.dequantize(ours), pt.quantize.dequantize(llama.compressed(table, 4)), rtol=0)


def test_llama_answers(tmp_path, capsys):
    model, folder = _tiny_llama(tmp_path)
    greedy = model.generate(torch.tensor([[2, 0, 1]]), max_new_tokens=13, do_sample=False)[0, 3:]
    llama.main(["a", "--model", folder, "--tokens", "13", "--template", "c{}b"])
    assert capsys.readouterr().out == "".join(LETTERS[each] for each in greedy if each != 26) + "\n"
    with pytest.raises(ValueError, match="3 tokens and 14 more do not fit the context of 16"):
        llama.main(["cab", "--model", folder, "--tokens", "14", "--template", "{}"])
    with pytest.raises(ValueError, match="is not a BERT model"):
        embeddings.load(folder, np.empty(0))


@pytest.mark.parametrize("backend", ["numpy", "torch", "dask"])
def test_embeddings_are_those_of_transformers_whatever_the_padding(tmp_path, capsys, backend):
    config = transformers.BertConfig(**SIZES, hidden_size=16, intermediate_size=24)
    model, folder = _saved(transformers.BertModel, config, tmp_path)
    sentences = ["a cat", "the dog sat by a tree", "a cap"]
    ids = [torch.tensor([[LETTERS.index(x) for x in each[:16]]]) for each in sentences]
    expected = torch.nn.functional.normalize(torch.cat([model(x).last_hidden_state.mean(1) for x in ids]))
    vectors = embeddings.embed(*embeddings.load(folder, array_of(backend)), sentences)
    assert_allclose(pt.to_numpy(vectors), expected, atol=1e-5)
    if backend == "numpy":
        embeddings.main([*sentences, "--model", folder])
        lines = [f"{expected[0] @ expected[n]:6.3f}  {sentences[n]}" for n in (1, 2)]
        assert capsys.readouterr().out.splitlines() == sorted(lines, reverse=True)
        with pytest.raises(ValueError, match="is not a Llama model"):
            llama.load(folder, np.empty(0))


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_decoded_matrix_is_never_in_memory(bits):
    weights = np.random.default_rng(0).standard_normal((1024, 1024), "float32")
    w = weights.astype(ml_dtypes.bfloat16) if bits == 16 else pt.quantize.quantize(weights, bits, block=64)
    dense = w.astype("float32") if bits == 16 else pt.quantize.dequantize(w)
    pt.jit(pt.nn.linear)(weights[0], w)  # Compiling takes memory too.
    tracemalloc.start()
    y = pt.jit(pt.nn.linear)(weights[0], w)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes / 4
    assert_allclose(y, dense @ weights[0], atol=1e-3)


def test_the_vector_of_a_product_is_computed_once(monkeypatch):
    def layers(x, a, b):
        return b @ np.exp(a @ x)

    kernels, schedule = [], groups._scheduled
    monkeypatch.setattr(groups, "_scheduled", lambda *args: kernels.append(args[:2]) or schedule(*args))
    groups._lowered.cache_clear()
    pt.jit(layers)(*map(np.zeros, [(200,), (400, 200), (300, 400)]))
    assert [sizes for kernel, sizes in kernels if "exp" in [x.op for x in kernel.exprs]] == [(400, 200)]
