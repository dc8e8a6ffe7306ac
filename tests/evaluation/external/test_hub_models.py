"""A hub's model gives the logits that its own library gives, with its own preprocessing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file, save_model
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from bench import evaluate
from bench.core.errors import BadInput
from bench.core.hashing import short_hash
from bench.evaluation.external.named_model import ModelOptions, load_named_model
from bench.models.checkpoints.reference import content_hash
from bench.models.small import digits_cnn
from bench.models.weights import load_weights
from bench.planning.checkpoint_list import read_list
from tests.support import CPU, write

IMAGES = torch.rand(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def load(*arguments):
    args = evaluate.parser().parse_args(map(str, arguments))
    return load_named_model(args.name, ModelOptions.model_validate(vars(args)))


def photographs():
    random = np.random.default_rng(0)
    for name, size in (("cat", (41, 60)), ("dog", (75, 38))):
        Path("own/val", name).mkdir(parents=True)
        Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8)).save(f"own/val/{name}/0.png")


@torch.no_grad()
def assert_gives(name, reference, outputs):
    """Each image in own/val gets the logits of `reference`, with these `outputs` first."""
    loaded, setup = load(name, "--dataset", "own")
    files = sorted(Path("own/val").glob("*/*"))
    images, labels = setup.dataset.test.floats(CPU)
    expected = torch.cat([reference(Image.open(files[label]).convert("RGB")) for label in labels])
    others = [output for output in range(expected.shape[1]) if output not in outputs]
    torch.testing.assert_close(loaded.model(images), expected[:, outputs + others], atol=1e-4, rtol=1e-4)


def timm_reference(model, config):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    return lambda image: model.eval()(transform(image)[None])


def transformers_reference(name):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model, processor = AutoModelForImageClassification.from_pretrained(name), AutoImageProcessor.from_pretrained(name)
    return lambda image: model(**processor(image, return_tensors="pt")).logits


def test_a_folder_of_timms():
    photographs()
    options = {"depth": 1, "embed_dim": 12, "patch_size": 8}
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=3, **options)
    images = {
        "input_size": [3, 32, 32],
        "crop_pct": 0.8,
        "interpolation": "bicubic",
        "mean": [0.1, 0.2, 0.3],
        "std": [0.4] * 3,
    }
    config = {"architecture": "vit_tiny_patch16_224", "model_args": options, "label_names": ["dog", "emu", "cat"]}
    Path("theirs.v1").mkdir()
    write(Path("theirs.v1/config.json"), json.dumps(config | {"pretrained_cfg": images}))
    save_file(model.state_dict(), "theirs.v1/model.safetensors")
    assert_gives("theirs.v1", timm_reference(model, images), [2, 0])

    write(Path("list.toml"), 'protocol = "digits"\n[[checkpoint]]\nfile = "theirs.v1"')
    (item,) = read_list(Path("list.toml"), Path()).items
    assert (item.title, item.origin.model) == ("theirs.v1", "timm:vit_tiny_patch16_224")


@pytest.mark.slow
def test_a_folder_of_transformers_whose_own_code_is_never_run():
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    photographs()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = ViTConfig(image_size=32, id2label={0: "dog", 1: "cat"}, initializer_range=0.5, **sizes)
    ViTForImageClassification(config).save_pretrained("theirs")
    ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3]).save_pretrained("theirs")
    assert_gives("theirs", transformers_reference("theirs"), [1, 0])

    write(Path("theirs/own.py"), "open('ran', 'w').close()")
    code = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Net"}
    write(Path("theirs/config.json"), json.dumps({"model_type": "own", "architectures": ["Net"], "auto_map": code}))
    with pytest.raises(BadInput, match="never run"):
        load("theirs", "--dataset", "own")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_published_imagenet_models_on_a_few_classes(real_data):
    for name in ("n01443537", "n02123045", "n07873807"):  # goldfish, tabby and pizza
        Path("own/val", name).mkdir(parents=True)
        shutil.copy(min((real_data / "tiny-imagenet-200/train" / name).rglob("*.*[gG]")), Path("own/val", name))
    # The timm that RobustBench pins cannot download through today's client.
    file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, pretrained_cfg_overlay={"file": file})
    assert_gives("timm:resnet18.a1_in1k", timm_reference(model, model.pretrained_cfg), [1, 281, 963])
    assert_gives("microsoft/resnet-50", transformers_reference("microsoft/resnet-50"), [1, 281, 963])


def test_settings_beside_a_file_are_in_its_identity_only_if_they_are_used():
    model = digits_cnn((1, 8, 8), 10).eval()
    file = Path("model.safetensors")
    save_file(model.state_dict(), file)
    flags = file, "--model", "digits-cnn", "--dataset", "digits"
    content = content_hash(file)
    plain = short_hash([[content], content, "digits-cnn", (), (), None], 16)
    given = load(*flags, "--mean", 0, "--std", 1)[0].ref.identity
    write(Path("config.json"), '{"num_classes": 10}')
    assert load(*flags)[0].ref.identity == plain

    write(Path("preprocessor_config.json"), '{"image_mean": [0.25], "image_std": 0.5}')
    loaded, _ = load(*flags)
    torch.testing.assert_close(loaded.model(IMAGES), model((IMAGES - 0.25) / 0.5))
    assert load(*flags, "--mean", 0, "--std", 1)[0].ref.identity == given
    reordered, _ = load(*flags, "--outputs", "1,0,2,3,4,5,6,7,8,9")
    assert len({plain, loaded.ref.identity, reordered.ref.identity}) == 3


@pytest.mark.parametrize("side", [6, 20])
def test_the_model_resizes_to_the_input_size(side):
    model = nn.Sequential(nn.Flatten(), nn.Linear(side**2, 10))
    torch.save(model.state_dict(), "theirs.pt")
    write(Path("net.py"), f"from torch import nn\nmake = lambda: nn.Sequential(nn.Flatten(), nn.Linear({side**2}, 10))")
    loaded, _ = load("theirs.pt", "--model", "net.py:make", "--dataset", "digits", "--input-size", side)
    resized = functional.interpolate(IMAGES, side, mode="bilinear", antialias=True)
    torch.testing.assert_close(loaded.model(IMAGES), model(resized))


@pytest.mark.parametrize("is_pruned_too", [False, True])
def test_pruned_weights_load(is_pruned_too):
    theirs, ours = nn.Linear(8, 3), nn.Linear(8, 3)
    prune.l1_unstructured(theirs, "weight", 0.5)
    if is_pruned_too:
        prune.identity(ours, "weight")
    torch.save(theirs.state_dict(), "theirs.pt")
    load_weights(ours, Path("theirs.pt"))
    torch.testing.assert_close(ours(IMAGES), theirs(IMAGES))


def test_a_layer_with_two_names_loads_from_either_but_not_from_different_values():
    theirs, ours = (nn.Sequential(*[nn.Linear(8, 8)] * 2) for _ in range(2))
    save_model(theirs, "theirs.safetensors")
    load_weights(ours, Path("theirs.safetensors"))
    torch.testing.assert_close(ours(IMAGES), theirs(IMAGES))
    torch.save(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).state_dict(), "untied.pt")
    with pytest.raises(BadInput, match="different values"):
        load_weights(ours, Path("untied.pt"))
