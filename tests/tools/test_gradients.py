"""The doctor recommends a performance option only if its gradients are those of eager code."""

import pytest
import torch
from torch.nn import functional

from bench.tools.doctor import autotune, check_process, float64_check
from bench.tools.doctor.gradients import compare_search, compare_training
from bench.tools.doctor.timing import Timed
from bench.training import learner
from tests.support import TINY, write
from tests.tools.test_doctor import FAULTY_MODEL, context_for

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def negated(tensor):
    """The same values, with the opposite gradient."""
    return 2 * tensor.detach() - tensor


def sound(model):
    return model


def negates_weight_gradients(model):
    def run(images):
        weights = {name: negated(weight) for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, images)

    return run


def negates_input_gradients(model):
    return lambda images: model(negated(images))


def loses_input_gradients_in_eval_mode(model):
    return lambda images: model(images if model.training else images.detach() + 0 * images)


def recommended(tmp_path, monkeypatch, choose, *settings):
    """Return what is recommended, and the findings, if each option takes half the time of the one before it."""
    seconds = (0.5**turn for turn in range(9))
    monkeypatch.setattr(autotune, "time_row", lambda *_: Timed(next(seconds), 0, 2))
    monkeypatch.setattr(autotune, "time_search", lambda *_: Timed(next(seconds), 0))
    monkeypatch.setattr(check_process.CheckProcess, "run", lambda process, trial: trial(process.plan_args.load(1)))
    plan_args = check_process.PlanArgs("digits", "n-fgsm", (*TINY, *settings), (), tmp_path, tmp_path, "cpu")
    findings = []
    return choose(plan_args, plan_args.plan(), findings.append), findings


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("compiler", "fault"),
    [
        (sound, None),
        (negates_weight_gradients, "weight gradients"),
        (negates_input_gradients, "input gradients"),
        (loses_input_gradients_in_eval_mode, "input gradients in eval mode"),
    ],
)
def test_a_compiler_is_recommended_only_with_the_right_gradients(tmp_path, monkeypatch, compiler, fault, precision):
    monkeypatch.setattr(learner, "_compiled", compiler)
    settings, findings = recommended(tmp_path, monkeypatch, autotune.fastest_training, f"train.precision={precision}")
    assert ("train.compile=true" in settings) == (fault is None)
    assert [finding.outcome for finding in findings] == ["ok", "ok", "warning" if fault else "ok"]
    assert (fault or "") in findings[-1].detail


def test_a_wrong_compiler_that_the_protocol_asks_for_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "_compiled", negates_weight_gradients)
    settings, (finding,) = recommended(tmp_path, monkeypatch, autotune.fastest_training, "train.compile=true")
    assert (settings, finding.outcome, "train.compile" in finding.cure) == ([], "failed", True)


@pytest.mark.parametrize(
    ("choose", "key"), [(autotune.fastest_training, "layout"), (autotune.fastest_search, "search_layout")]
)
def test_a_layout_that_is_wrong_only_at_full_size_is_not_recommended(tmp_path, monkeypatch, choose, key):
    fault = "x = 2 * x.detach() - x if len(x) > 8 and weight.stride(1) == 1 else x"
    model = write(tmp_path / "faulty.py", FAULTY_MODEL.format(fault=fault))
    monkeypatch.setattr(learner, "_compiled", sound)
    usual = f"model.name={model}:Faulty", f"execution.{key}=contiguous"
    settings, findings = recommended(tmp_path, monkeypatch, choose, *usual)
    assert f"execution.{key}=channels-last" not in settings
    assert [finding.outcome for finding in findings[:2]] == ["ok", "warning"]
    assert "input gradients" in findings[1].detail


def test_nothing_is_recommended_for_a_network_that_is_too_random_to_check(tmp_path, monkeypatch):
    model = write(tmp_path / "faulty.py", FAULTY_MODEL.format(fault="x = x * torch.randn_like(x)"))
    settings, (finding,) = recommended(tmp_path, monkeypatch, autotune.fastest_training, f"model.name={model}:Faulty")
    assert (settings, finding.outcome, "vary too much" in finding.detail) == ([], "warning", True)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("precision", "search"), [("fp32", "fp32"), ("tf32", "tf32"), ("bf16", "fast")])
def test_sound_code_with_dropout_passes_in_each_precision(tmp_path, monkeypatch, precision, search, device):
    monkeypatch.setattr(learner, "_compiled", sound)
    network = "model.name=wrn-10-1", "model.dropout=0.3", "train.compile=true"
    settings = *network, f"train.precision={precision}", f"eval.search={search}"
    context = context_for(tmp_path, "n-fgsm", *settings, device=torch.device(device))
    for comparison in (compare_training(context, context.plan.specs[0]), compare_search(context)):
        assert (comparison.is_wrong, comparison.is_conclusive) == (False, True), str(comparison)


@pytest.mark.parametrize(("product", "name"), [("conv2d", "convolutions"), ("linear", "matrix products")])
def test_tf32_is_noticed_where_fp32_was_asked_for(tmp_path, monkeypatch, product, name):
    def rounded(tensor):
        """TF32 has the ten bits of mantissa that fp16 has."""
        return tensor.half().float() if tensor.dtype == torch.float32 else tensor

    context = context_for(tmp_path, "n-fgsm")
    assert float64_check.check_fp32(context).outcome == "ok"
    exact = getattr(functional, product)
    monkeypatch.setattr(functional, product, lambda x, weight, *rest: exact(rounded(x), rounded(weight), *rest))
    finding = float64_check.check_fp32(context)
    assert (finding.outcome, finding.subject) == ("failed", name)
