"""Checks with published weights, which this downloads. ``make check-models`` runs it through pytest."""

import re

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from PIL import Image

import embeddings
import gpt2
import llama
import portensor as pt
import resnet
from command_line import array_of
from pretrained import config_of, weights_of

GPT2 = "distilbert/distilgpt2"
PROMPT = "An op is one plain function, and every array library that follows the standard can run it. " * 3
#: From timm's names to those of transformers.
RENAMES = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"^fc": "classifier.1",
}

on_each_backend = pytest.mark.parametrize("backend", ["numpy", "torch", "dask"])


def check(label, ours, theirs, tolerance=1e-3):
    ours, theirs = pt.to_numpy((ours, theirs))
    print(f"\n{label}: the largest difference is {np.abs(ours - theirs).max():.1e}")
    assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def their_gpt2():
    model = transformers.GPT2LMHeadModel.from_pretrained(GPT2).requires_grad_(False)
    ids = transformers.AutoTokenizer.from_pretrained(GPT2)(PROMPT, return_tensors="pt").input_ids
    greedy = model.generate(ids[:, :6], max_new_tokens=8, do_sample=False)
    return ids, model(ids).logits, greedy[0].tolist()


@on_each_backend
def test_gpt2(their_gpt2, backend):
    (ids, expected, greedy), like = their_gpt2, array_of(backend)
    (params, config), ids = gpt2.load(GPT2, like), pt.convert(ids, like=like)
    whole, cache, pieces = pt.to_numpy(gpt2.forward(params, config, ids)[0]), None, []
    check(f"GPT-2 on {backend}", whole, expected)
    for piece in (slice(20), slice(20, 21), slice(21, None)):
        logits, cache = gpt2.forward(params, config, ids[:, piece], cache)
        pieces.append(logits)
    check("with a cache, and without", pt.concatenate(pieces, axis=1), whole)
    assert list(gpt2.generate(params, config, greedy[:6], 8, 1, 1.0, 0)) == greedy[6:]


@pytest.fixture(scope="module")
def their_resnet():
    sizes = {
        "layer_type": "basic",
        "depths": [2] * 4,
        "hidden_sizes": [64, 128, 256, 512],
        "num_labels": 1000,
    }
    model, weights = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)), {}
    for name, x in weights_of(resnet.MODEL, torch.empty(0)).items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = x
    model.load_state_dict(weights)
    return model.eval()


@on_each_backend
def test_resnet(their_resnet, backend, tmp_path):
    Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 30).save(tmp_path / "grey.png")
    picture = resnet.read_image(tmp_path / "grey.png", config_of(resnet.MODEL)["pretrained_cfg"])
    x, like = (
        np.stack([picture, pt.random.default_rng(0).normal(0, 1, picture.shape, "float32")]),
        array_of(backend),
    )
    ours = resnet.forward(weights_of(resnet.MODEL, like), pt.convert(x, like=like))
    check(f"ResNet-18 on {backend}", ours, their_resnet(torch.from_numpy(x)).logits)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_llama(backend, bits):
    """Quantized weights are given to transformers too, so that only the arithmetic differs."""
    model = transformers.LlamaForCausalLM.from_pretrained(llama.MODEL, dtype=torch.float32).requires_grad_(
        False
    )
    ids = transformers.AutoTokenizer.from_pretrained(llama.MODEL)(llama.CHAT.format(PROMPT)).input_ids
    (params, config), batch = llama.load(llama.MODEL, array_of(backend), bits), torch.tensor([ids])
    for name, x in model.named_parameters():
        if bits < 16 and x.ndim == 2:
            x.copy_(pt.convert(pt.quantize.dequantize(params[name.removeprefix("model.")]), like=x))
    read = llama.reader(params, config, len(ids))
    ours = np.stack([pt.to_numpy(read(token, position)) for position, token in enumerate(ids)])
    check(f"SmolLM2 in {bits} bits on {backend}", ours, model(batch).logits[0])
    greedy = model.generate(batch, max_new_tokens=8, do_sample=False)[0, len(ids) :].tolist()
    assert list(llama.generate(params, config, ids, 8)) == [x for x in greedy if x != config["eos_token_id"]]


@on_each_backend
def test_embeddings(backend):
    sentences = [PROMPT, "How do I sort an array?", "Ünïcödé, and 数字"]
    batch = transformers.AutoTokenizer.from_pretrained(embeddings.MODEL)(
        sentences, padding=True, return_tensors="pt"
    )
    states = transformers.BertModel.from_pretrained(embeddings.MODEL).requires_grad_(False)(**batch)[0]
    expected = torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1))
    ours = embeddings.embed(*embeddings.load(embeddings.MODEL, array_of(backend)), sentences)
    check(f"MiniLM on {backend}", ours, expected, 1e-5)
