"""A failure of the device stops the work or changes nothing. It never becomes a score, or the user's fault."""

import itertools
import zipfile
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from bench import api
from bench.core import failures
from bench.core.config import Model
from bench.core.errors import BadInput
from bench.core.worker_context import WorkerContext
from bench.data import readers
from bench.data.catalog import CATALOG
from bench.evaluation.target import Target
from bench.evaluation.validation import validate_model
from bench.launch.counting import count_batch
from bench.models import execution, zoo
from bench.models.checkpoints import reader
from bench.training import second_order, train_state
from methods.core.threat import LinfBall
from tests.support import CPU, NET_TEMPLATE, tiny_plan, write

GREY = (1, 8, 8)
OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
CUDNN = RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
UNKNOWN = RuntimeError("a fault that no list names")


@pytest.fixture(autouse=True)
def nothing_logged_yet():
    failures.log_fallback.cache_clear()


def exhaust_memory(*_, **__):
    """Make torch's own allocator fail, so that the error is the real one."""
    torch.empty(2**60, dtype=torch.uint8)


class Failing(nn.Module):
    """It raises whenever `fails` says so, which all its copies share."""

    def __init__(self, model, error, fails):
        super().__init__()
        self.model = model
        self.check = lambda images: self.throw(error) if fails(images) else None

    def throw(self, error):
        raise type(error)(*error.args)

    def forward(self, images):
        self.check(images)
        return self.model(images)


@pytest.fixture(scope="module")
def natural(trained):
    return api.load_model(trained["no-at"].path)


def pgd20(model):
    return api.evaluate(model, dataset="digits", eps=0.3, attacks=["pgd20"], size=20)["pgd20"]


def validation(model):
    return validate_model(model, readers.read_digits().test[:20], LinfBall(0.3), "fp32", WorkerContext(CPU, 1)).robust


@pytest.mark.parametrize("error", [OUT_OF_MEMORY, UNKNOWN])
@pytest.mark.parametrize("score", [pgd20, validation])
def test_no_single_failed_pass_changes_a_score(natural, score, error):
    expected = score(natural)
    assert expected <= 5
    outcomes = []
    for failing in range(12):  # every pass with a gradient that comes before the attack, and its first steps
        calls = itertools.count()
        model = Failing(natural, error, lambda x, calls=calls, at=failing: x.requires_grad and next(calls) == at)
        try:
            outcomes.append(score(model))
        except RuntimeError as raised:
            outcomes.append(str(raised))
        assert next(calls) > failing
    assert set(outcomes) <= {expected, str(error)}


@pytest.mark.parametrize("error", [OUT_OF_MEMORY, CUBLAS, CUDNN])
@pytest.mark.parametrize("score", [pgd20, validation])
def test_a_device_that_fails_at_every_gradient_is_not_a_model_without_one(natural, score, error):
    with pytest.raises(RuntimeError, match=str(error)[:11]):
        score(Failing(natural, error, lambda images: images.requires_grad))


def test_a_gradient_that_goes_missing_is_an_error_and_not_zero(natural):
    images, labels = readers.read_digits().test[:4].floats(CPU)
    target = Target(Failing(natural, UNKNOWN, lambda images: images.requires_grad), images)
    with pytest.raises(RuntimeError, match="no list names"):
        target.loss_gradient(images, labels)


def batch_norm_network():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(72, 10))


FALLBACKS = {
    "single image": execution.takes_one_image,
    "contiguous layout": lambda model, images: execution.use_layout(model, images, "channels-last", reduced=False),
    "folding BatchNorm": execution.fold_batch_norm,
    "search in fp32": execution.in_bf16,
}


@pytest.mark.parametrize("name", FALLBACKS)
def test_a_fallback_is_logged_once_and_is_never_taken_for_a_device_failure(name, monkeypatch, capsys):
    monkeypatch.setattr(execution, "output_layer", lambda *_: None)
    images = torch.rand(2, *GREY)
    with pytest.raises(RuntimeError, match="cuDNN"):
        FALLBACKS[name](Failing(batch_norm_network(), CUDNN, lambda _: True), images)
    for _ in range(2):
        FALLBACKS[name](Failing(batch_norm_network(), UNKNOWN, lambda _: True), images)
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert str(UNKNOWN) in line


def test_a_cost_that_cannot_be_counted_is_logged(tmp_path, capsys):
    code = "from methods import Method, register\n@register('mine')\nclass Mine(Method):\n"
    code += "    def perturb(self, step):\n        return step.images * step.images.max().item()\n"
    plan = tiny_plan(tmp_path, "mine", plugins=[write(tmp_path / "mine.py", code)])
    assert count_batch(plan, plan.specs[0]) is None
    (line,) = capsys.readouterr().err.splitlines()
    assert "mine is estimated" in line
    assert "item()" in line


def test_closed_forms_are_not_disabled_for_lack_of_memory(monkeypatch):
    monkeypatch.setattr(second_order, "closed_forms", exhaust_memory)
    with pytest.raises(RuntimeError, match="memory"):
        second_order.closed_forms_work.__wrapped__("cpu")


@pytest.mark.parametrize("place", ["on_import", "on_building", "on_calling"])
def test_a_model_is_not_blamed_for_a_lack_of_memory(tmp_path, place):
    lines = {"on_import": "", "on_building": "", "on_calling": "", place: "torch.empty(2**60, dtype=torch.uint8)"}
    file = write(tmp_path / "net.py", NET_TEMPLATE.format(**lines))
    with pytest.raises(RuntimeError, match="memory"):
        zoo.check_model(zoo.build_model(Model(name=f"{file}:Net"), GREY, 10), "net", GREY, 10)


def test_files_are_not_called_damaged_for_a_lack_of_memory(tmp_path, monkeypatch):
    torch.save({"weight": torch.ones(3)}, tmp_path / "weights.pt")
    monkeypatch.setattr(torch, "load", exhaust_memory)
    monkeypatch.setattr(readers, "_torchvision", lambda _: exhaust_memory)
    with pytest.raises(RuntimeError, match="memory"):
        reader.read_entries(tmp_path / "weights.pt")
    with pytest.raises(RuntimeError, match="memory"):
        readers.Cifar(CATALOG["cifar10"], tmp_path).read()
    with pytest.raises(RuntimeError, match="memory"):
        readers.Svhn(CATALOG["svhn"], tmp_path).read()


def test_a_saved_state_is_renamed_only_if_the_file_itself_is_bad(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise UNKNOWN

    run = SimpleNamespace(resume_file=tmp_path / "resume.pt")
    torch.save(dict.fromkeys(train_state.KEYS, torch.ones(3)), run.resume_file)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", fail)
        with pytest.raises(RuntimeError, match="no list names"):
            train_state.saved_state(run)
    assert train_state.saved_state(run).keys() == train_state.KEYS

    with zipfile.ZipFile(run.resume_file, "w") as archive:
        archive.writestr("notes.txt", "not a state")
    assert train_state.saved_state(run) is None
    assert not run.resume_file.exists()


def test_a_device_failure_is_found_behind_another_error():
    wrapper = BadInput("the model does not load")
    wrapper.__cause__ = MemoryError()
    with pytest.raises(BadInput):
        failures.raise_if_device_failure(wrapper)
