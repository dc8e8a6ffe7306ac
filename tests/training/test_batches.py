"""Cutout, extra images, and batches that are read from disk."""

import numpy as np
import pytest
import scipy.stats
import torch
from torchvision.transforms import v2

from bench.core.config import Train
from bench.core.errors import BadInput
from bench.core.worker_context import WorkerContext
from bench.data.dataset import Images
from bench.data.mapped import MappedImages
from bench.records.differences import differences, shared_settings
from bench.training.build import build_trainer
from bench.training.loader import AugmentedBatches, StreamedBatches, generator_for, resized_crops
from tests.support import CPU, finished, tiny_plan, work_here

PIXELS = np.random.default_rng(0).integers(1, 256, size=(70, 12, 10, 3), dtype=np.uint8)
LABELS = np.arange(70) % 7


def own_and_extra(kind=Images):
    return kind.from_arrays(PIXELS[:50], LABELS[:50]), kind.from_arrays(PIXELS[50:], LABELS[50:])


@pytest.mark.parametrize("in_batch", [0, 5])
def test_batches_from_disk_are_those_from_memory_in_any_order_of_asking(in_batch):
    train = Train(batch_size=16, cutout=3)
    (own, extra), (own_mapped, extra_mapped) = own_and_extra(), own_and_extra(MappedImages)
    held = AugmentedBatches(own, train, 1, CPU, extra, in_batch)
    streamed = StreamedBatches(own_mapped, train, 1, CPU, extra_mapped, in_batch)
    for position in [(0, 0), (0, 0), (0, 1), (0, 3), (1, 0), (7, 2), (0, 2)]:
        batch = streamed.get(*position)
        torch.testing.assert_close(batch, held.get(*position), atol=0, rtol=0)
        assert batch.images.is_contiguous()


@pytest.mark.parametrize("side", [3, 4])
def test_cutout_blackens_one_square_around_any_pixel_and_changes_nothing_else(side):
    images, _ = own_and_extra()
    plain, cut = (AugmentedBatches(images, Train(crop_padding=0, cutout=size), 0, CPU) for size in (0, side))
    squares = set()
    for top, left in np.ndindex(12, 10):
        mask = np.zeros((12, 10), bool)
        mask[max(0, top - side // 2) : top - side // 2 + side, max(0, left - side // 2) : left - side // 2 + side] = 1
        squares.add(mask.tobytes())
    seen = set()
    for epoch in range(30):
        before, after = plain.get(epoch, 0).images, cut.get(epoch, 0).images
        assert after.equal(before * (after > 0))
        seen |= {channel.numpy().tobytes() for channel in (after == 0).flatten(0, 1)}
    assert seen == squares


def test_extra_images_have_their_share_and_their_own_numbers():
    own, extra = own_and_extra()
    train = Train(batch_size=16, crop_padding=0, flip=False)
    mixed, plain = AugmentedBatches(own, train, 0, CPU, extra, 12), AugmentedBatches(own, train, 0, CPU)
    for index, share in enumerate([12, 12, 12, 1]):
        batch = mixed.get(0, index)
        is_own = batch.indices < 50
        assert (int((~is_own).sum()), len(batch.indices.unique())) == (share, len(batch.indices))
        assert batch.indices[is_own].equal(plain.get(0, index).indices[is_own])
        assert batch.images.equal(torch.from_numpy(PIXELS)[batch.indices].permute(0, 3, 1, 2) / 255)
        assert batch.labels.tolist() == LABELS[batch.indices].tolist()


@pytest.mark.parametrize("size", [(256, 341), (600, 30)])
def test_resized_crops_are_distributed_as_torchvision_s(size):
    torch.manual_seed(0)
    image = torch.empty(3, *size)
    theirs = [v2.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    ours = resized_crops(torch.tensor([size] * 1500), generator_for(0, 0))
    for our_values, their_values in zip(ours.numpy().T, np.array(theirs).T, strict=True):
        assert scipy.stats.ks_2samp(our_values, their_values, method="asymp").pvalue > 0.01
    assert (ours[:, :2] + ours[:, 2:] <= torch.tensor(size)).all()


def test_a_resized_batch_is_torchvision_s_crop_of_each_whole_image():
    images = MappedImages(PIXELS, torch.arange(70), torch.from_numpy(LABELS), (3, 8, 8))
    batch = StreamedBatches(images, Train(batch_size=32, crop_padding=0), 5, CPU, resizes=True).get(2, 1)
    boxes = resized_crops(torch.tensor([(12, 10)] * 32), generator_for(5, 2, 1)).tolist()
    flips = []
    for image, index, box in zip(batch.images, batch.indices, boxes, strict=True):
        theirs = v2.functional.resized_crop(torch.from_numpy(PIXELS[index]).permute(2, 0, 1), *box, [8, 8]) / 255
        flips.append(image.allclose(theirs.flip(2), atol=1.5 / 255))
        assert flips[-1] or image.allclose(theirs, atol=1.5 / 255)
    assert 8 < sum(flips) < 24


def test_the_doctor_s_float64_run_gets_the_same_resized_batches():
    def first_batch():
        images = MappedImages(PIXELS, torch.arange(70), torch.from_numpy(LABELS), (3, 8, 8))
        return StreamedBatches(images, Train(crop_padding=0, flip=False), 0, CPU, resizes=True).get(0, 0).images

    single = first_batch()
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(first_batch(), single.double(), atol=1e-7, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def extra_file(name, seed=0, count=100, shape=(8, 8), classes=10):
    image = np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)
    np.savez(name, image=image, label=np.arange(count) % classes)
    return f"data.extra={name}", "data.extra_share=0.25"


def test_extra_images_are_known_by_content_and_scoring_does_without_them(tmp_path):
    first = tiny_plan("results", "n-fgsm", *extra_file(tmp_path / "more.npz"))
    (run,) = finished(first)
    assert str(tmp_path) not in run.spec_file.read_text()
    (plain,) = finished(tiny_plan("results"))
    assert run.training().cost == plain.training().cost
    assert run.training().history[-1].loss > plain.training().history[-1].loss  # noise is hard to learn
    rescore = tiny_plan("results", "n-fgsm", *extra_file("renamed.npz"), "eval.attacks=fgsm")
    assert rescore.experiment_dir == first.experiment_dir
    (tmp_path / "renamed.npz").unlink()
    finished(rescore)

    changed = tiny_plan("results", "n-fgsm", *extra_file("more.npz", seed=1))
    assert changed.experiment_dir != first.experiment_dir
    words = differences([shared_settings(plan.specs[0]) for plan in (first, changed)])
    assert words[0] != words[1]
    assert "of the extra images" in words[0]
    extra_file("more.npz", seed=2)
    assert "has changed since this run was launched" in work_here(changed)[0]


@pytest.mark.parametrize(
    ("options", "setting", "message"),
    [
        ({"shape": (9, 9)}, "seeds=0", "give them that shape"),
        ({"classes": 11}, "seeds=0", "the label 10"),
        ({"count": 3}, "seeds=0", "has fewer"),
        ({}, "data.extra_share=0.001", "has both kinds"),
        ({}, "data.extra_share=0", "both extra and extra_share"),
        ({}, "data.extra=absent.npz", "there is no file absent.npz"),
    ],
)
def test_extra_images_that_cannot_be_mixed_in_are_refused(options, setting, message):
    with pytest.raises(BadInput, match=message):
        tiny_plan("results", "n-fgsm", *extra_file("more.npz", **options), setting)


def test_each_extra_image_has_its_own_state():
    plan = tiny_plan("results", "atas", "train.batch_size=64", *extra_file("more.npz"))
    spec = plan.specs[0]
    trainer = build_trainer(
        spec, plan.network, lambda: plan.method(spec), plan.source.load(), WorkerContext(CPU, 1), "fp32"
    )
    before = trainer.method.perturbations.clone()
    trainer.advance()
    changed = (trainer.method.perturbations != before).flatten(1).any(1)
    assert (len(changed), int(changed[256:].sum())) == (256 + 100, 16)
    assert changed.nonzero().flatten().equal(trainer.batches.get(0, 0).indices.sort().values)
