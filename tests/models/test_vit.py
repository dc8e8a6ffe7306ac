from importlib.util import find_spec

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchvision.models import VisionTransformer as TorchvisionViT

from bench import api
from bench.core.config import Model
from bench.core.errors import BadInput
from bench.evaluation.diagnostics import dominant_eigenvalues
from bench.evaluation.target import Target
from bench.models.vit import VisionTransformer
from bench.models.zoo import build_model
from tests.support import finished, require, tiny_plan, write

SMALL = """
from bench.models.vit import VisionTransformer

def vit():
    return VisionTransformer((1, 8, 8), 10, width=8, depth=1, heads=2)
"""


def ours():
    return VisionTransformer((3, 8, 8), 10, width=8, depth=1, heads=2)


def torchvision_s():
    model = TorchvisionViT(8, 4, 1, 2, 8, 16, num_classes=10)
    torch.nn.init.normal_(model.heads.head.weight)
    return model


def test_vit_tiny_is_timm_s_with_patches_of_four():
    require(find_spec("timm"), "the timm extra is not installed")
    import timm

    theirs = timm.create_model("vit_tiny_patch16_224", patch_size=4, img_size=32, num_classes=10).eval()
    model = build_model(Model(name="vit-tiny"), (3, 32, 32), 10).eval()
    model.load_state_dict(theirs.state_dict())
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(model(images), theirs(images))


def test_patches_that_leave_out_pixels_are_refused():
    with pytest.raises(BadInput, match="patches of 4 pixels, which do not cover images of 10x8"):
        build_model(Model(name="vit-tiny"), (1, 8, 10), 10)


@pytest.mark.parametrize("make", [ours, torchvision_s])
def test_the_eigenvalue_of_a_vit_is_that_of_its_whole_hessian(make):
    torch.manual_seed(0)
    model, images, labels = make().eval(), torch.rand(1, 3, 8, 8), torch.tensor([3])
    with sdpa_kernel(SDPBackend.MATH):
        hessian = torch.autograd.functional.hessian(lambda x: functional.cross_entropy(model(x), labels), images)
    expected = torch.linalg.eigvalsh(hessian.view(192, 192)).abs().max().item()
    assert dominant_eigenvalues(Target(model, images), images, labels).item() == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_attacks_and_analyses_run_on_a_vit(cli, tmp_path):
    file = write(tmp_path / "vit.py", SMALL)
    settings = "eval.attacks=pgd10,fgsm,apgd", "eval.diagnostics=eigenvalue,sparsity", "eval.diagnostic_size=2"
    (run,) = finished(tiny_plan("results", "n-fgsm", f"model.name={file}:vit", "threat.eps=0.5", *settings))
    (line,) = api.runs("results").itertuples()
    assert line.apgd <= line.sa
    assert all(run.score(measurement) for measurement in run.requested())
    assert cli("analyze", "eigenvalue", run.path, "--size", 2).status == 0
