"""The benchmarks compare like with like, and sum it up correctly. Nothing here is timed."""

import inspect
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tapes
from scripts.benchmarks import models, steps, summary, workloads
from scripts.benchmarks.layer_cases import CASES
from scripts.benchmarks.timing import Timing, Turn, processor
from tapes import nn


def round_of(**milliseconds):
    return {name: Timing(time, 0.0, [1.0] * 5) for name, time in milliseconds.items()}


def test_warm_up_is_left_out_of_the_step_time_and_reported_apart():
    timing = Timing.of(Turn("mlp", 2, 2, batches=1), [3.0, 5.0, 5.5, 6.0], [])
    assert (timing.milliseconds, timing.start_up) == (500, 4)


def test_merged_runs_give_medians_over_all_rounds_against_the_best_of_each_kind(tmp_path):
    first = [round_of(ours=2, ddp=4, local=1, torch=9, jax=3), round_of(ours=2, ddp=6, local=4)]
    second = [round_of(ours=2, ddp=20, local=1, torch=1, jax=2)]
    for name, rounds in ("first", first), ("second", second):
        summary.save({"mlp": rounds}, tmp_path / name)
    assert summary.ratios(summary.merge(tmp_path.iterdir())[processor()]["mlp"]) == {
        "DDP / 2 workers": "3.00 (2.00-10.00)",
        "Fastest single process / our best": "2.50 (2.00-3.00)",
        "Which": "JAX / workers=0",
    }


@pytest.mark.parametrize(
    ("workload", "other", "loss", "agree"),
    [
        ("mlp", "torch", 1.0001, True),
        ("mlp", "torch", 1.05, False),
        ("mlp", "torch", np.nan, False),
        ("resnet", "torch", 1.05, True),
        ("resnet", "ddp", 1.05, False),
        ("encoder", "ddp", 1.05, True),
        ("encoder", "ddp", 1.5, False),
    ],
)
def test_losses_may_differ_only_by_rounding_batch_norm_or_dropout(workload, other, loss, agree):
    rounds = [round_of(ours=1) | {other: Timing(1, 0, [loss] * 5)}]
    assert steps.agree(workload, rounds) == agree


def test_every_layer_and_loss_that_computes_has_a_case():
    structure = {"Module", "ModuleDict", "ModuleList", "Sequential"}
    views = {"Flatten", "Identity", "Unflatten"}
    keyed = {"DynamicEmbedding", "DynamicEmbeddingBag"}  # PyTorch has none: see dynamic_tables.py
    layers = {name for name in nn.__all__ if inspect.isclass(getattr(nn, name))} - keyed
    losses = {name for name in nn.__all__ if "loss" in name or "entropy" in name}
    stacks = {"TransformerDecoder", "TransformerEncoder"}  # functions build these cases
    assert {"encoder stack", "decoder stack"} <= CASES.keys()
    assert (layers | losses) - {case.layer for case in CASES.values()} == structure | views | stacks


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_the_layer_benchmark_notices_unlike_results():
    from scripts.benchmarks import layers

    ours, (peer, *_), wrong = layers.prepare(CASES["conv 1x1 32 to 64 at 16"])
    assert not wrong
    ours.layer.weight.data = 1.01 * ours.layer.weight.data
    assert layers.differences(ours.results(), peer.results()) == ["input 0"]


SMALLER = {
    "resnet": replace(workloads.WORKLOADS["resnet"], data=partial(workloads.pictures, (3, 64, 64))),
    "lora": replace(
        workloads.WORKLOADS["lora"],
        model=partial(models.AdaptedGPT2, 300, 128),
        data=partial(workloads.texts, 300, 16),
    ),
    **workloads.OTHERS,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALLER)
@pytest.mark.needs("torch")
def test_a_model_and_its_twin_train_the_same_weights_the_same_way(name, monkeypatch):
    from scripts.benchmarks import torch_workloads as twins

    monkeypatch.setitem(twins.MODELS, "lora", partial(twins.AdaptedGPT2, 300, 128))
    workload = SMALLER[name]
    model, batch = workload.model().train(not workload.has_dropout), workload.data(4, 0)
    twin = twins.twin(name, model.state_dict()).train(model.training)
    loss, deltas = tapes.value_and_grad(workload.loss)(model, batch)
    (expected := twins.loss(twin, twins.tensors(batch))).backward()
    gradients = {path: w.grad.numpy() for path, w in twin.named_parameters() if w.requires_grad}
    assert loss == pytest.approx(expected.item(), 1e-4) and deltas.keys() == gradients.keys()
    for path, wanted in gradients.items():  # one ReLU that rounds the other way costs up to 1%
        assert np.linalg.norm(deltas[path] - wanted) <= 3e-2 * np.linalg.norm(wanted) + 1e-6, path


def test_resnet_and_lora_have_their_published_sizes():
    def size(model, *, trained):
        weights = model.named_weights().values()
        return sum(weight.size for weight in weights if weight.is_trainable == trained)

    assert size(models.ResNet(), trained=True) == 11_689_512
    assert size(adapted := models.AdaptedGPT2(), trained=False) == 81_912_576
    assert size(adapted, trained=True) == 147_456


@pytest.mark.needs("onnxruntime")
def test_every_contender_for_latency_gives_the_same_scores(tmp_path):
    from scripts.benchmarks import latency

    model, row = nn.Linear(3, 2), np.ones((1, 3), np.float32)
    for call in latency.contenders((model, row, []), tmp_path / "model.onnx").values():
        np.testing.assert_allclose(np.ravel(call()), np.ravel(model(row)), atol=1e-6)
