"""Each example, loaded as the command line loads it, on data small enough to take a moment."""

import gzip
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

from workers import train
from workers.runs import sources

EXAMPLES = Path(__file__).parents[1] / "scripts" / "examples"


@pytest.fixture(autouse=True)
def examples_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def job_of(name, **settings):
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


def test_the_recommender_finds_the_signal_in_skewed_clicks():
    job = job_of("recommender", rows=30_000, users=2000, items=500)
    assert np.mean(job.train["user"] < 100) > 0.5
    assert train(job, workers=0, progress=False).metrics["auc"] > 0.75


def test_the_recommender_reads_a_ratings_file(tmp_path):
    pairs = np.random.default_rng(0).integers(20, size=(8000, 2))
    lines = [f"user{user},{1000 + item},{4.5 if (user + item) % 2 else 1}" for user, item in pairs]
    (path := tmp_path / "ratings.csv").write_text("\n".join(["who,what,stars", *lines, "x,1,"]))
    result = trained("recommender", ratings=str(path))
    assert len(result.weights["users.weight"]) == len(result.weights["items.weight"]) == 21
    assert result.metrics["auc"] > 0.95
    liked, disliked, _ = result.model(
        np.array(["user3", "user3", "new"]), np.array([1010, 1011, 7])
    )
    assert liked > 0 > disliked


def test_the_area_under_the_curve_is_scikit_learns():
    peer = pytest.importorskip("sklearn.metrics").roc_auc_score
    scores, liked = np.random.default_rng(0).integers([[5], [2]], size=(2, 101))
    ours = function_of("recommender", "area_under_curve")
    assert ours(scores, liked) == pytest.approx(peer(liked, scores))
