"""What cannot be trained is refused by name, and nothing is left behind."""

import pytest

import tapes
from tests.workers.jobs import rows, train_here
from tests.workers.pytorch.modules import between, functional, job_of, loss, nn, torch


class Noting(nn.Identity):
    def get_extra_state(self):
        return {"version": 1}


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[:, 0]])
        return x


class Narrow(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.bfloat16().requires_grad_(False)

    def forward(self, x):
        return self.layer(x.bfloat16()).float()


def overlapping():
    module = between(nn.Linear(8, 8), nn.Linear(8, 8))
    module[2].weight.data = module[1].weight.data
    return module


def hooked():
    (module := between())[0].weight.register_hook(torch.sign)
    return module


MODULES = {
    "'1.weight' is lazy": lambda: between(nn.LazyLinear(8)),
    "'1.weight' is on the meta device": lambda: between(nn.Linear(8, 8, device="meta")),
    "'0.weight' is torch.bfloat16": lambda: between().bfloat16(),
    "'1.weight' is torch.complex64": lambda: between(nn.Linear(8, 8, dtype=torch.complex64)),
    "'1.layer.running_mean', which is bfloat16": lambda: between(Narrow(nn.BatchNorm1d(8))),
    "'1' has max_norm": lambda: between(nn.Embedding(8, 8, max_norm=1)),
    "'1' is of class SyncBatchNorm": lambda: between(nn.SyncBatchNorm(8)),
    "The model is of class DataParallel": lambda: nn.DataParallel(between()),
    "'1._extra_state', which is neither": lambda: between(Noting()),
    r"'1.seen' has shape \(1,\)": lambda: between(Growing()),
    "'1.weight' and '2.weight' are two tensors": overlapping,
    "'0.weight' has a gradient hook": hooked,
    "no trainable weight": lambda: between().requires_grad_(False),
}


def assert_refused(job, message, tmp_path, **arguments):
    with pytest.raises((TypeError, ValueError), match=message):
        train_here(job, run_dir=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("message", MODULES)
def test_a_module_is_refused(message, tmp_path):
    assert_refused(job_of(MODULES[message]), message, tmp_path)


@pytest.mark.slow
def test_a_compiled_module_is_refused(tmp_path):
    assert_refused(job_of(lambda: torch.compile(between())), "before torch.compile", tmp_path)
    (job := job_of()).model[0].compile()
    assert_refused(job, "'0' is compiled in place", tmp_path)


def after(action):
    def changed(model, batch):
        action(model, batch)
        return loss(model, batch)

    return changed


OTHER = between()
LOSSES = [
    ("writes to the parameter '0.weight'", after(lambda m, _: m[0].weight.data.clamp_(-9, 9))),
    (
        "writes to the parameter '0.bias'",
        after(lambda m, _: setattr(m[0].bias, "data", m[0].bias * 2)),
    ),
    (
        "writes to the parameter '2.weight'",
        after(lambda m, batch: functional.embedding(batch["y"], m[2].weight, max_norm=1)),
    ),
    (r"calls backward\(\) itself", after(lambda m, batch: loss(m, batch).backward())),
    ("not part of the model", lambda m, batch: loss(m, batch) + loss(OTHER, batch)),
    ("touches no trainable weight", lambda m, batch: loss(m, batch).detach()),
    (r"returned shape \(8, 3\)", lambda m, batch: m(batch["x"])),
    ("count gets no gradient", lambda m, batch: tapes.Mean(loss(m, batch), loss(m, batch))),
    ("'logits' must be a number", lambda m, b: {"loss": loss(m, b), "logits": m(b["x"])}),
]


@pytest.mark.parametrize(("message", "function"), LOSSES, ids=[each for each, _ in LOSSES])
def test_a_loss_is_refused(message, function, tmp_path):
    assert_refused(job_of(loss=function), message, tmp_path)


def test_a_layer_that_merges_its_weights_for_evaluation_is_refused(tmp_path):
    class Merging(nn.Linear):
        def train(self, mode=True):
            if not mode:
                self.weight.data += 1
            return super().train(mode)

    job = job_of(lambda: between(Merging(8, 8)), validation=rows(8))
    assert_refused(job, "writes to the parameter '1.weight'", tmp_path)


@pytest.mark.parametrize(
    ("message", "action"),
    [
        ("writes to the parameter '2.bias'", lambda model: model[2].bias.detach().zero_()),
        ("unfreezes '0.bias'", lambda model: model[0].bias.requires_grad_()),
    ],
)
def test_a_later_change_to_a_parameter_stops_the_run(message, action):
    job = job_of(loss=after(lambda model, _: tapes.current_step() == 2 and action(model)))
    job.model[0].requires_grad_(False)
    with pytest.raises(ValueError, match=message):
        train_here(job)


def test_a_bfloat16_norm_may_stay_in_eval_mode():
    job = job_of(lambda: between(Narrow(nn.BatchNorm1d(8)).eval()), steps=20)
    job.model[1].layer.register_buffer("gap", torch.tensor(torch.nan).bfloat16())
    assert not train_here(job).weights["1.layer.running_mean"].any()


def test_a_last_batch_that_leaves_batch_norm_one_row_is_refused(tmp_path):
    job = job_of(lambda: between(nn.BatchNorm1d(8)), batch_size=8, micro_batches=2, steps=3)
    job.train = rows(19)
    assert_refused(job, "last batch has 3 rows", tmp_path)
    job.steps = 2  # which ends before that batch
    assert train_here(job).steps == 2


def test_an_export_to_onnx_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"torch\.onnx\.export"):
        tapes.to_onnx(between(), rows(2)["x"], tmp_path / "model.onnx")


def test_compiling_is_refused(tmp_path):
    assert_refused(job_of(), "compile=True traces tapes", tmp_path, compile=True)


def test_an_optimizer_of_pytorchs_is_refused():
    with pytest.raises(TypeError, match=r"torch\.optim\.Adam cannot run on the servers"):
        job_of(optimizer=torch.optim.Adam(OTHER.parameters()))
