import pytest
import safetensors.torch
import torch
from torch import nn

from bench import api
from bench.core.config import Model
from bench.core.errors import BadInput
from bench.models.execution import fold_batch_norm, output_layer
from bench.models.weights import load_weights
from bench.models.zoo import build_model, check_model
from tests.support import finished, tiny_plan, write

NAMES = ["resnet18", "preact-resnet18", "wrn-16-2", "small-cnn", "fast-mnist", "tiny-cnn", "digits-cnn", "pooled-cnn"]
OWN_MODEL = """
from torch import nn

def make(num_classes, in_channels):
    return nn.Sequential(nn.Conv2d(in_channels, 4, 3), nn.Flatten(), nn.Linear(144, num_classes))
"""


def small():
    return build_model(Model(name="digits-cnn"), (1, 8, 8), 10)


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("resnet18", (3, 32, 32), 11_173_962),
        ("preact-resnet18", (3, 32, 32), 11_172_170),
        ("wrn-34-10", (3, 32, 32), 46_160_474),
        ("wrn-28-10", (3, 32, 32), 36_479_194),
        ("small-cnn", (1, 28, 28), 312_202),
        ("fast-mnist", (1, 28, 28), 166_406),
    ],
)
def test_sizes_are_the_field_s(name, shape, parameters):
    with torch.device("meta"):
        model = build_model(Model(name=name), shape, 10)
    assert sum(weight.numel() for weight in model.parameters()) == parameters


@pytest.mark.parametrize("name", NAMES)
def test_every_model_takes_every_shape(name):
    for shape in ((1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 64, 64)):
        model = build_model(Model(name=name), shape, 7)
        check_model(model, name, shape, 7)
        assert model(torch.rand(3, *shape)).shape == (3, 7)


def test_folding_removes_batchnorm_and_keeps_the_function():
    model, images = build_model(Model(mean=[0.5], std=[0.25]), (3, 8, 8), 10), torch.rand(4, 3, 8, 8)
    model(images)
    fused = fold_batch_norm(model, images)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fused(images), model.eval()(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {"model": {f"module._orig_mod.{key}": value for key, value in state.items()}},
        lambda state: {"net": {key: value for key, value in state.items() if "num_batches" not in key}},
    ],
)
def test_checkpoints_load_in_their_usual_wrappings(tmp_path, wrap):
    theirs, ours = small(), small()
    torch.save(wrap(theirs.state_dict()), tmp_path / "weights.pt")
    load_weights(ours, tmp_path / "weights.pt")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_loading_is_strict(tmp_path):
    state, file = small().state_dict(), tmp_path / "weights.safetensors"
    del state["0.weight"]
    safetensors.torch.save_file(state | {"9.bias": torch.zeros(3), "spare": torch.zeros(1)}, file)
    with pytest.raises(BadInput, match=r"lacks 0.weight; it has the extra spare; .* 9.bias \(\[3\], not \[10\]\)"):
        load_weights(small(), file)
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(BadInput, match="truncated"):
        load_weights(small(), file)


def test_a_user_s_model_is_known_by_content_and_kept_with_its_run(tmp_path):
    def plan_with(name, source):
        return tiny_plan(tmp_path, "fgsm-uap", f"model.name={write(tmp_path / name, source)}:make")

    (run,) = finished(plan_with("net.py", OWN_MODEL))
    assert plan_with("elsewhere/renamed.py", OWN_MODEL + "# a remark").specs[0].id == run.spec.id
    assert plan_with("net.py", OWN_MODEL.replace("nn.Flatten()", "nn.ReLU(), nn.Flatten()")).specs[0].id != run.spec.id
    assert len(api.load_model(run.path)) == 3
    with pytest.raises(BadInput, match="10 logits"):
        plan_with("wrong.py", OWN_MODEL.replace("144, num_classes", "144, 3"))


class Headed(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.hidden, self.classifier, self.gate = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.combine = forward

    def forward(self, images):
        return self.combine(self, self.hidden(images.flatten(1)).relu())


@pytest.mark.parametrize(
    ("forward", "found"),
    [
        (lambda self, x: self.classifier(x), "classifier"),
        (lambda self, x: self.classifier(x).div_(2).log_softmax(1), "classifier"),
        (lambda self, x: (self.classifier(x), self.gate(x))[0], "classifier"),
        (lambda self, x: self.classifier(x * self.gate(x).sigmoid()), "classifier"),
        (lambda self, x: self.classifier(x) * self.gate(x).sigmoid(), None),
        (lambda self, x: (x * self.gate(x).sigmoid()) @ self.classifier.weight, None),
    ],
)
def test_the_output_layer_is_never_a_gate_or_an_unused_head(forward, found):
    model = Headed(forward)
    assert output_layer(model, torch.rand(2, 1, 2, 2)) is (found and getattr(model, found))
