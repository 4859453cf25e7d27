"""Each example, loaded as the command line loads it, on data small enough to take a moment."""

import gzip
import os
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.isolation import run_in_private_network
from workers import train
from workers.runs import sources

EXAMPLES = Path(__file__).parents[1] / "scripts" / "examples"


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def job_of(name, /, **settings):
    return sources.job_function(sources.file_source(EXAMPLES / f"{name}.py"))(**settings)


def function_of(name, function):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[function]


def trained(name, **settings):
    return train(job_of(name, **settings), workers=0, progress=False)


@pytest.fixture
def clothes(tmp_path):
    """IDX files in which a picture's class is the height of a bright band."""
    rng = np.random.default_rng(0)
    for part, rows in ("train", 128), ("t10k", 40):
        labels = rng.integers(4, size=rows, dtype=np.uint8)
        images = rng.integers(60, size=(rows, 28, 28), dtype=np.uint8)
        images[np.arange(28) // 7 == labels[:, None]] = 255
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            path = tmp_path / f"{part}-{name}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))
    return str(tmp_path)


@pytest.mark.parametrize(("name", "size"), [("fashion_mnist", 247_766), ("cnn", 421_642)])
@pytest.mark.slow
def test_pictures_are_learnt_by_the_reference_models(clothes, name, size):
    result = trained(name, folder=clothes, epochs=3, batch_size=32)
    assert result.metrics["accuracy"] == 1
    assert sum(weight.size for weight in result.weights.values()) == size


def test_missing_pictures_say_where_to_get_them(tmp_path):
    with pytest.raises(FileNotFoundError, match="dataset-fashion-mnist"):
        job_of("fashion_mnist", folder=str(tmp_path))


def test_jitter_moves_each_picture_by_at_most_a_pixel():
    dots = np.zeros((400, 1, 28, 28), np.float32)
    dots[:, 0, 10, 20] = 1
    moved = function_of("cnn", "jitter")({"x": dots, "y": None}, np.random.default_rng(0))["x"]
    pictures, _, rows, columns = moved.nonzero()
    assert moved.shape == dots.shape and pictures.tolist() == list(range(400))
    assert set(zip(rows, columns, strict=True)) == {
        (r, c) for r in (9, 10, 11) for c in (19, 20, 21)
    }


def test_the_transformer_learns_to_continue_its_text(tmp_path):
    (path := tmp_path / "text").write_text("the quick fox. " * 200)
    settings = {"steps": 80, "lr": 2e-2, "context": 8, "width": 32, "blocks": 1}
    model = trained("transformer", text=str(path), **settings).model
    assert model.head.weight is model.tokens.weight
    sample = function_of("transformer", "sample")
    assert sample(model, "the q", 24, temperature=0.1) == "the quick fox. the quick fox."


def test_a_text_shorter_than_the_context_is_refused(tmp_path):
    (path := tmp_path / "text").write_text("short")
    with pytest.raises(ValueError, match="has 5 bytes"):
        job_of("transformer", text=str(path))


def test_the_heat_equations_residual_is_zero_for_its_solution():
    job, exact = job_of("pinn"), function_of("pinn", "exact")
    assert job.loss(exact, job.validation) < 1e-12
    assert job.loss(lambda x, t: exact(x, 2 * t), job.validation) > 0.01


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_the_heat_equation_is_solved_on_two_workers():
    assert train(job_of("pinn"), workers=2, progress=False).metrics["max_error"] < 1e-3


def test_the_generated_ids_are_skewed_and_some_are_new_each_day():
    draw = function_of("click_logs", "draw_ids")
    monday, tuesday = (draw(np.random.default_rng(0), "item_id", 50_000, day) for day in (0, 1))
    counts = np.sort(np.unique(monday, return_counts=True)[1])[::-1]
    assert counts[:999].sum() == pytest.approx(25_000, rel=0.02)  # log(1000) / log(1,000,000)
    assert np.isin(np.unique(tuesday), monday).mean() == pytest.approx(0.95, abs=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_the_recommender_gains_from_yesterday_and_is_the_same_on_workers(tmp_path):
    days = function_of("click_logs", "write_logs")(tmp_path, days=3, rows=30_000)
    first = trained("recommender", train=days[0], validation=days[1], batch_size=512)
    settings = {"train": days[1], "validation": days[2], "batch_size": 512}
    cold = trained("recommender", **settings)
    warm = trained("recommender", **settings, warm_start=first.run_dir)
    assert warm.metrics["auc"] > cold.metrics["auc"] + 0.005 > 0.62
    job = job_of("recommender", **settings, warm_start=first.run_dir)
    assert train(job, workers=2, compile=True, progress=False).fingerprint == warm.fingerprint


@pytest.fixture
def tiny_gpt2(tmp_path):
    """A folder with a random model and a tokenizer of four words, and a text in them."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({"the": 0, "quick": 1, "fox": 2, "ran": 3}, "the")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": None}
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4, **sizes)).save_pretrained(
        tmp_path
    )
    (tmp_path / "text").write_text("the quick fox ran " * 100)
    return {"name": str(tmp_path), "text": str(tmp_path / "text"), "context": 8, "lr": 2e-2}


@pytest.mark.slow
@pytest.mark.needs("transformers")
def test_a_hugging_face_model_learns_its_text_from_a_tokenizers_batches(tiny_gpt2):
    from safetensors.torch import load_file
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_gpt2["name"])
    job = job_of("distilgpt2", **tiny_gpt2)
    job.train = job.validation = {"text": ["the quick fox ran the quick fox ran"] * 8}
    job.collate = lambda rows: tokenizer([row["text"] for row in rows], return_tensors="pt")
    job.loss = lambda model, batch: model(**batch, labels=batch["input_ids"])
    result = train(job, workers=0, progress=False)
    assert result.history[0]["loss"] > 1 and result.metrics["loss"] < 0.1
    assert result.model.lm_head.weight is result.model.transformer.wte.weight
    job.model.load_state_dict(load_file(result.run_dir / "weights.safetensors"), strict=True)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.needs("transformers")
def test_distilgpt2_survives_a_killed_worker():
    quiet = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(EXAMPLES.parents[1])}
    # Only this first process may reach the hub.
    here = (
        "import distilgpt2, workers; "
        "print(workers.train(distilgpt2.job(steps=6), workers=0, progress=False).fingerprint)"
    )
    clean = subprocess.check_output(
        [sys.executable, "-c", here], cwd=EXAMPLES, env=quiet, text=True
    )
    script = sys.executable, EXAMPLES / "distilgpt2.py", "--steps=6", "--kill-after=2"
    done = run_in_private_network(*script, environment=quiet | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stdout
    assert "Killed the worker" in done.stdout and f"fingerprint: {clean}" in done.stdout
