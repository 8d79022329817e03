"""The example models agree with other implementations, learn, and resume. Nothing is downloaded."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import optree
import pytest
import threadpoolctl
import tokenizers
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import gpt2
import language_model
import number_words
import portensor as pt
import resnet
import transformer
from benchmarks import torch_models
from command_line import array_of

BACKENDS = ["numpy", "torch", "dask"]
PREPARATION = {"input_size": [3, 32, 32], "crop_pct": 0.95, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}


@pytest.fixture(autouse=True, scope="module")
def _one_blas_thread():
    """On a busy machine, BLAS's threads wait for each other far longer than these products take."""
    with threadpoolctl.threadpool_limits(1):
        yield


@pytest.fixture
def printed(capsys):
    def run(example, *args):
        example.main(list(map(str, args)))
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A model of letters, and the folder that transformers saved it in."""
    folder, letters = tmp_path_factory.mktemp("gpt2"), "abcdefghijklmnopqrstuvwxyz."
    sizes = {"vocab_size": 27, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=26, eos_token_id=26))
    for x in model.eval().requires_grad_(False).parameters():
        x.add_(torch.randn_like(x) * 0.3)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, []))
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, str(folder)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gpt2_gives_the_logits_of_transformers_with_and_without_a_cache(tiny_gpt2, backend):
    (model, folder), like = tiny_gpt2, array_of(backend)
    params, config = gpt2.load(folder, like)
    ids = torch.randint(27, (2, 7), generator=torch.Generator().manual_seed(0))
    expected, ids, cache = model(ids).logits, pt.convert(ids, like=like), None
    assert_allclose(pt.to_numpy(gpt2.forward(params, config, ids)[0]), expected, atol=1e-4)
    for piece in (slice(3), slice(3, 4), slice(4, 7)):
        logits, cache = gpt2.forward(params, config, ids[:, piece], cache)
        assert_allclose(pt.to_numpy(logits), expected[:, piece], atol=1e-4)


def test_transformers_loads_what_we_save(tiny_gpt2, tmp_path):
    model, folder = tiny_gpt2
    model.config.save_pretrained(tmp_path)
    pt.io.save(tmp_path / "model.safetensors", {"transformer": gpt2.load(folder, np.empty(0))[0]})
    loaded, ids = transformers.GPT2LMHeadModel.from_pretrained(tmp_path), torch.arange(5)[None]
    assert torch.equal(loaded(ids).logits, model(ids).logits)


def test_gpt2_generates(tiny_gpt2, printed):
    model, folder = tiny_gpt2
    greedy = model.generate(torch.tensor([[2, 0, 1]]), max_new_tokens=13, do_sample=False)[0]
    (text,) = printed(gpt2, "cab", "--model", folder, "--tokens", 13, "--top-k", 1)
    assert text.split() == [chr(ord("a") + each) for each in greedy if each != 26]
    sampled = [printed(gpt2, "", "--model", folder, "--tokens", 3, "--backend", each) for each in BACKENDS]
    assert sampled[0] == sampled[1] == sampled[2]
    assert sampled[0] != printed(gpt2, "", "--model", folder, "--tokens", 3, "--seed", 1)
    with pytest.raises(ValueError, match="17 tokens and 1 more do not fit the context of 16"):
        printed(gpt2, "a" * 17, "--model", folder, "--tokens", 1)
    with pytest.raises(ValueError, match="is not a ResNet-18"):
        printed(resnet, "any.png", "--model", folder)


@pytest.mark.parametrize("backend", BACKENDS)
def test_resnet_gives_torchs_logits(backend):
    args = torch_models.resnet_params(4, 5), np.random.default_rng(0).random((2, 3, 40, 33), "float32")
    params, x = pt.convert(args, like=array_of(backend))
    logits = resnet.forward(params, x.rechunk({0: 1}) if isinstance(x, da.Array) else x)
    assert_allclose(
        pt.to_numpy(logits), torch_models.resnet(*pt.convert(args, like=torch.empty(0))), atol=1e-4
    )


def test_resnet_names_what_is_in_a_file(tmp_path, printed):
    params, path = torch_models.resnet_params(4, 5), tmp_path / "red.png"
    config = {"architecture": "resnet18", "pretrained_cfg": PREPARATION, "id2label": dict(enumerate("abcde"))}
    (tmp_path / "config.json").write_text(json.dumps(config))
    Image.new("RGB", (50, 40), "red").save(path)
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        printed(resnet, path, "--model", tmp_path)
    pt.io.save(tmp_path / "model.safetensors", params)
    x = torch.tensor([2.5, -4 / 3, -0.75]).reshape(1, 3, 1, 1).expand(1, 3, 32, 32)
    chance, best = torch_models.resnet(pt.convert(params, like=x), x)[0].softmax(0).max(0)
    lines = printed(resnet, path, "--model", tmp_path, "--top", 9)
    assert (len(lines), lines[1].split()) == (6, [f"{chance:.1%}", "class", str(int(best)), "abcde"[best]])


def test_images_are_read_as_they_are_displayed(tmp_path):
    def read(image, **options):
        image.save(tmp_path / "image.png", **options)
        return resnet.read_image(tmp_path / "image.png", PREPARATION)

    pixels = np.random.default_rng(0).integers(256, size=(20, 30), dtype="uint8")
    pixels[:8] = 255
    grey, exif = Image.fromarray(pixels), Image.Exif()
    expected, exif[0x0112] = read(grey.convert("RGB")), 6
    hidden = np.stack([np.where(pixels == 255, 0, pixels), np.where(pixels == 255, 0, 255)], -1)
    see_through = Image.fromarray(hidden.astype("uint8"))
    for image in (
        grey,
        grey.convert("P"),
        Image.fromarray(pixels * np.uint16(257)),
        see_through.convert("RGBA"),
    ):
        assert_array_equal(read(image), expected, err_msg=image.mode)
    assert_array_equal(read(grey.transpose(Image.Transpose.ROTATE_90), exif=exif), expected)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("the cat sat on the café\nthe dog sat by a tree\n" * 20, "utf-8")
    return tmp_path / "text.txt"


def test_the_language_model_learns(text, printed):
    lines = printed(language_model, text, "--steps", 80, "--width", 16)
    assert lines[0] == "252 words to train on and 28 held out, with 11 in the vocabulary"
    assert float(lines[-1].split()[-1]) < 1.1


def test_a_text_may_come_from_any_system(text):
    expected, original = language_model.read_words(text, "utf-8-sig"), text.read_text("utf-8")
    text.write_bytes(original.replace("\n", " \r\n\r\n").replace("é", "e\u0301").encode("utf-8-sig"))
    assert language_model.read_words(text, "utf-8-sig") == expected
    text.write_text(original, "utf-16")
    assert language_model.read_words(text, "utf-16") == expected
    with pytest.raises(ValueError, match="name its --encoding"):
        language_model.main([str(text)])


def test_an_error_is_one_line(text):
    text.write_text(" \n")
    command = [sys.executable, Path(language_model.__file__), text]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"error: {text} has 0 words and line ends, and training needs at least 10\n"


@pytest.mark.parametrize("example", [language_model, transformer])
def test_resuming_is_the_same_as_not_stopping(example, text, tmp_path, printed):
    options = (
        [text, "--width", 16] if example is language_model else ["--digits=3", "--head-size=8", "--layers=1"]
    )
    straight, stopped = tmp_path / "straight", tmp_path / "new" / "stopped"
    expected = printed(example, *options, "--steps", 4, "--checkpoint", straight)
    printed(example, *options, "--steps", 2, "--checkpoint", stopped)
    lines = printed(example, *options, "--steps", 4, "--checkpoint", stopped)
    lines.remove("resuming after step 2")
    assert lines == expected
    optree.tree_map(assert_array_equal, pt.io.load(stopped), pt.io.load(straight))
    with pytest.raises(ValueError, match="from a run with another seed"):
        printed(example, *options, "--seed", 1, "--checkpoint", stopped)


def test_training_goes_on_alike_on_another_backend(text, tmp_path, printed):
    options = [text, "--width", 16, "--rate", 0.5]
    expected = printed(language_model, *options, "--steps", 3)
    for steps, backend in enumerate(reversed(BACKENDS), 1):
        more = ["--steps", steps, "--backend", backend, "--checkpoint", tmp_path / "run"]
        lines = printed(language_model, *options, *more)
    assert lines[-2:] == expected[-2:]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_transformer_has_torchs_gradient(backend):
    params = transformer.new_params(pt.random.default_rng(0), len(number_words.WORDS), 13, 8, 1)
    batch = [number_words.encoded([say(7), say(4321)]) for say in (number_words.english, number_words.german)]
    theirs = optree.tree_map(lambda x: torch.tensor(x, requires_grad=True), params)
    expected = torch_models.transformer_loss(theirs, *map(torch.tensor, batch), 0.0)
    expected.backward()
    args = pt.convert((params, *batch), like=array_of(backend))
    value, gradients = pt.to_numpy(pt.value_and_grad(transformer.loss)(*args))
    assert value == pytest.approx(expected.item(), rel=1e-5)
    optree.tree_map(lambda ours, x: assert_allclose(ours, x.grad, atol=1e-5), gradients, theirs)


def test_the_transformers_gradient_is_one_graph():
    params = transformer.new_params(pt.random.default_rng(0), len(number_words.WORDS), 13, 8, 1)
    batch = [number_words.encoded([say(7), say(4321)]) for say in (number_words.english, number_words.german)]
    step = pt.value_and_grad(transformer.loss)
    graph = pt.make_graph(step)(params, *batch)
    assert "library" not in graph.primitives
    assert str(graph).count("\n") > len(graph.primitives) > 100
    params = pt.tree_map(lambda x: x * 0.5 + 0.01, params)
    pt.tree_map(lambda a, b: assert_allclose(a, b, atol=1e-5), graph(params, *batch), step(params, *batch))


def test_the_transformer_learns_to_translate(printed):
    lines = printed(
        transformer, 342, "--digits=3", "--head-size=8", "--layers=1", "--steps=300", "--rate=0.02"
    )
    assert lines[-2] == "three hundred forty two -> drei hundert zwei und vierzig"
    assert int(re.match(r"(\d+) of 27 unseen", lines[-1])[1]) >= 24


def test_a_wide_beam_finds_the_likeliest_sentence():
    start, end = number_words.START, number_words.END
    tables = np.log(np.random.default_rng(0).dirichlet(np.ones(5), size=(8, 4, 5)))

    def score(table, ids):
        ids = [start, *(ids[: ids.index(end) + 1] if end in ids else ids)]
        return sum(table[place, a, b] for place, (a, b) in enumerate(itertools.pairwise(ids)))

    def found(beam):
        def next_scores(ids):
            return tables[np.arange(8).repeat(beam), ids.shape[1] - 1, ids[:, -1]]

        best = transformer.beam_search(next_scores, 8, beam, 4)
        return [score(table, ids[1:].tolist()) for table, ids in zip(tables, best, strict=True)]

    expected = [max(score(table, ids) for ids in itertools.product(range(5), repeat=3)) for table in tables]
    assert found(25) == expected != found(1)


def test_the_task():
    assert " ".join(number_words.english(21_101)) == "twenty one thousand one hundred one"
    assert " ".join(number_words.german(21_101)) == "ein und zwanzig tausend ein hundert eins"
    assert number_words.encoded([number_words.german(999_999)]).shape[1] == transformer.LENGTH
