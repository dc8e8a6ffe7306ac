"""Data as people bring it: test images alone, CSV files, other containers, tags and transparency."""

import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from bench.core.errors import BadInput
from bench.data import cache
from bench.data.catalog import IMAGENET100
from bench.data.sources import DataSource, load_matching
from bench.planning.planner import make_plan
from tests.data.test_data import LABELS, PIXELS, folders, load, npz
from tests.support import write


def pairs(images):
    return {(images.whole(index).tobytes(), int(label)) for index, label in enumerate(images.labels)}


def expected(count):
    return {(image.tobytes(), label) for image, label in zip(PIXELS[:count], LABELS, strict=False)}


@pytest.mark.parametrize("place", ["test", "val", "validation", "."])
def test_a_folder_of_test_images_alone_is_read_but_not_trained_on(tmp_path, place):
    shutil.copytree(folders(tmp_path / "both") / "test", tmp_path / "alone" / place)
    for _ in ("decoded", "cached"):
        data = load(tmp_path / "alone")
        assert (len(data.train), pairs(data.test), data.notes) == (0, expected(8), ())
    assert load_matching(DataSource("./alone", tmp_path / "alone"), data.info).class_names == tuple(
        f"class{label}" for label in range(4)
    )
    with pytest.raises(BadInput, match="no training images"):
        make_plan("digits", "no-at", assignments=[f"data.name={tmp_path / 'alone'}"])


@pytest.mark.parametrize("names", [("Training", "Testing"), ("seg_train", "seg_test")])
def test_splits_under_other_names_are_not_taken_for_classes(tmp_path, names):
    root = folders(tmp_path / "data")
    for old, new in zip(("train", "test"), names, strict=True):
        (root / old).rename(root / new)
    with pytest.raises(BadInput, match="train/CLASS/"):
        load(root)


def test_arrays_alone_keep_their_labels_as_names(tmp_path):
    np.savez(tmp_path / "some.npz", x_test=PIXELS, y_test=np.array([2, 9, 10, 700])[LABELS])
    data = load(tmp_path / "some.npz")
    assert (data.info.train_images, pairs(data.test), data.class_names) == (0, expected(24), ("2", "9", "10", "700"))


def test_extra_images_are_renumbered_with_the_arrays(tmp_path):
    np.savez(tmp_path / "extra.npz", x=PIXELS, y=LABELS + 1)
    source = DataSource("./data.npz", npz(tmp_path / "data.npz", labels=LABELS + 1), extra=tmp_path / "extra.npz")
    assert pairs(source.load().extra) == expected(24)


def test_medmnist_s_arrays(tmp_path):
    sizes = {"train": 24, "val": 4, "test": 8}
    images = {f"{split}_images": PIXELS[:size] for split, size in sizes.items()}
    labels = {f"{split}_labels": LABELS[:size, None].astype(np.uint8) for split, size in sizes.items()}
    np.savez_compressed(tmp_path / "med.npz", **images, **labels)
    assert load(tmp_path / "med.npz").info == load(npz(tmp_path / "plain.npz")).info


def flat(folder, count):
    folder.mkdir(parents=True)
    for index in range(count):
        Image.fromarray(PIXELS[index]).save(folder / f"{index}.png")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label\n", "images/{index}.png,{label}\n"),
        ("", "{index}.png;{label}\r\n"),
        ("\ufeffClass\tWidth\tImage\n", "{label}\t8\timages\\{index}.png\n"),
        ("id,digit\n", "{index},{label}.0\n"),
    ],
)
def test_a_csv_file_labels_images(tmp_path, header, row):
    flat(tmp_path / "data/images", 24)
    rows = [row.format(index=index, label=[2, 9, 10, 11][label]) for index, label in enumerate(LABELS)]
    table = tmp_path / "data/labels.csv"
    table.write_bytes("".join([header, *rows]).encode())
    for data in (load(table), load(table.parent)):
        assert (pairs(data.test), data.class_names, data.notes) == (expected(24), ("2", "9", "10", "11"), ())


@pytest.mark.parametrize("name", ["{split}.csv", "{split}/metadata.csv", "all.csv"])
def test_csv_files_give_the_same_data_as_class_folders(tmp_path, name):
    tables = {}
    for split, count in (("train", 24), ("test", 8)):
        flat(tmp_path / "data" / split, count)
        row = f"{split}/{{}}.png,class{{}},{split}" if name == "all.csv" else "{}.png,class{}"
        lines = tables.setdefault(name.format(split=split), ["file,label,split" if name == "all.csv" else "file,label"])
        lines += [row.format(index, LABELS[index]) for index in range(count)]
    for file, lines in tables.items():
        write(tmp_path / "data" / file, "\n".join(lines))
    assert load(tmp_path / "data").info == load(folders(tmp_path / "plain")).info


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\n0.png,a\n7.png,b", "row 3: no image files are called '7.png'"),
        ("7.png,b\n0.png,a\n1.png,b", "row 1: no image files"),
        ("file,label\n0.png,a\n1.png,", "1.png has no label"),
        ("file,label\n0.png,a\n0.png,b", "give each image one"),
        ("file,label\n0.png,cat\n1.png,Cat", "spell each class in one way"),
        ("row,id,label\n0,1,a\n1,0,b", "several columns"),
        ("file,cat,dog\n0.png,0,1\n1.png,1,0", "no single column of labels"),
        ("label,p0,p1\n7,200,255", "no column names the image files.*x_train"),
    ],
)
def test_a_bad_csv_file_is_named_with_its_cause(tmp_path, text, message):
    flat(tmp_path / "data", 2)
    with pytest.raises(BadInput, match=message):
        load(write(tmp_path / "data/labels.csv", text))


def test_row_numbers_are_not_taken_for_the_files_names(tmp_path):
    flat(tmp_path / "data", 2)
    assert pairs(load(write(tmp_path / "data/labels.csv", ",file,label\n0,1.png,b\n1,0.png,a")).test) == expected(2)


def test_a_table_of_predictions_is_not_taken_for_the_labels(tmp_path):
    root = folders(tmp_path / "data")
    shutil.rmtree(root / "train")
    (root / "test").rename(root / "val")
    write(root / "predictions.csv", "file,class\n0.png,class1\n1.png,class0")
    assert pairs(load(root).test) == expected(8)
    (root / "predictions.csv").rename(root / "val/predictions.csv")
    with pytest.raises(BadInput, match="different classes"):
        load(root / "val")


def test_another_container_is_called_what_it_is(tmp_path):
    torch.save({"x_test": torch.zeros(2)}, tmp_path / "data.pt")
    with pytest.raises(BadInput, match=r"a file from torch\.save.*train/CLASS/"):
        load(tmp_path / "data.pt")
    with pytest.raises(BadInput, match="an archive, which must be unpacked"):
        load(shutil.make_archive(tmp_path / "data", "zip", folders(tmp_path / "data")))
    with pytest.raises(BadInput, match=r"part\.parquet is a Parquet table"):
        load(write(tmp_path / "hub/part.parquet", "").parent)


def test_orientation_tags_are_applied(tmp_path):
    root = folders(tmp_path / "tagged")
    tags = Image.Exif()
    tags[0x0112] = 6  # a viewer turns it clockwise
    Image.fromarray(np.rot90(PIXELS[5])).save(root / "train/class1/5.png", exif=tags)
    assert pairs(load(root).train) == expected(24)


def test_transparency_is_laid_on_black_and_counted(tmp_path):
    root = folders(tmp_path / "data")
    full = np.full((8, 8), 255, np.uint8)
    ink = PIXELS[5, ..., 0]
    Image.fromarray(np.dstack([PIXELS[1], full])).save(root / "train/class1/1.png")
    assert (pairs(load(root).train), load(root).notes) == (expected(24), ())
    Image.fromarray(np.dstack([full, ink])).save(root / "train/class1/5.png")
    assert (np.dstack([ink] * 3).tobytes(), 1) in pairs(load(root).train)
    assert "transparent parts of 1 image" in load(root).notes[0]
    Image.fromarray(np.dstack([0 * full, ink])).save(root / "train/class1/5.png")
    with pytest.raises(BadInput, match="black on a transparent ground"):
        load(root)


def test_swapped_files_of_one_name_size_and_date_are_not_served_from_the_cache(tmp_path):
    for label in range(2):
        (tmp_path / f"data/{label}").mkdir(parents=True)
        Image.fromarray(PIXELS[label]).save(tmp_path / f"data/{label}/a.bmp")
        os.utime(tmp_path / f"data/{label}/a.bmp", (0, 0))
    assert pairs(load("data").test) == expected(2)
    for old, new in ("0x", "10", "x1"):
        (tmp_path / "data" / old).rename(tmp_path / "data" / new)
    assert pairs(load("data").test) == {(PIXELS[0].tobytes(), 1), (PIXELS[1].tobytes(), 0)}


@pytest.mark.parametrize("limit", [0, cache.ALWAYS_CHECKED_BYTES])
def test_a_cache_with_damaged_pixels_is_made_again(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(cache, "ALWAYS_CHECKED_BYTES", limit)
    root = folders(tmp_path / "data")
    info = load(root).info
    for read in (lambda: load(root), lambda: load_matching(DataSource("./data", root), info)):
        with next(root.glob(f"{cache.FOLDER}/*.pixels")).open("r+b") as file:
            file.write(bytes(500))
        assert pairs(read().train) == expected(24)


def test_a_small_cache_s_need_of_room_is_not_rounded_to_nothing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(BadInput, match=r"at least 6\.1 kB .* has 2\.0 kB free"):
        load(folders(tmp_path / "data"))


def test_imagenet100_takes_its_classes_from_any_folder_that_has_them(tmp_path):
    def plan(*settings):
        own = "data.name=imagenet", "data.resize=8", "model.name=tiny-cnn"
        return make_plan("imagenet100", "gat", assignments=[*own, *settings])

    others = ("n00000001", "n99999999")
    for split in ("train", "val"):
        for number, name in enumerate((*IMAGENET100, *others)):
            (tmp_path / "imagenet" / split / name).mkdir(parents=True)
            Image.new("RGB", (9, 9), (number, 0, 0)).save(tmp_path / "imagenet" / split / name / "0.png")
    full = plan("select.size=4")
    (spec,) = full.specs
    assert (spec.data.classes, spec.row.settings["weight"], full.leak, full.source.load().notes) == (100, 20, None, ())
    assert plan("select.size=4", "data.classes=none").specs[0].data.classes == 102
    assert plan("select.size=1", "eval.attacks=pgd10", f"data.classes={','.join(others)}").specs[0].data.classes == 2
    for folder in [folder for name in others for folder in tmp_path.glob(f"imagenet/*/{name}")]:
        shutil.rmtree(folder)
    assert plan("select.size=4").specs[0].id == spec.id
    shutil.rmtree(tmp_path / "imagenet/val" / IMAGENET100[7])
    with pytest.raises(BadInput, match=f"lacks 1 of the 100 classes.*{IMAGENET100[7]}"):
        plan()


def loose_images(root, count):
    root.mkdir()
    for number in range(count):
        Image.fromarray(PIXELS[number]).save(root / f"image{number}.png")
    return [f"image{number}.png,{LABELS[number]}" for number in range(count)]


def test_a_sample_submission_is_not_taken_for_the_test_labels(tmp_path):
    rows = loose_images(tmp_path / "data", 12)
    write(tmp_path / "data" / "train.csv", "\n".join(rows[:8]))
    write(tmp_path / "data" / "sample_submission.csv", "\n".join(f"image{number}.png,0" for number in range(8, 12)))
    with pytest.raises(BadInput, match=r"sample_submission\.csv names no split"):
        load(tmp_path / "data")
    write(tmp_path / "data" / "test.csv", "\n".join(rows[8:]))
    assert pairs(load(tmp_path / "data").test) == expected(12) - expected(8)


@pytest.mark.parametrize(("title", "values"), [("is_valid", ("False", "True")), ("Usage", ("Training", "PublicTest"))])
def test_training_images_are_not_scored_because_their_column_has_another_name(tmp_path, title, values):
    rows = [f"{row},{values[number >= 8]}" for number, row in enumerate(loose_images(tmp_path / "data", 12))]
    write(tmp_path / "data" / "labels.csv", "\n".join([f"path,label,{title}", *rows]))
    with pytest.raises(BadInput, match=f"by the column '{title}'"):
        load(tmp_path / "data")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64])
def test_arrays_of_zeros_and_ones_are_black_and_white(tmp_path, dtype):
    np.savez(tmp_path / "binary.npz", x=(PIXELS > 127).astype(dtype), y=LABELS)
    np.savez(tmp_path / "bytes.npz", x=(PIXELS > 127) * np.uint8(255), y=LABELS)
    assert load(tmp_path / "binary.npz").info == load(tmp_path / "bytes.npz").info


def test_accents_are_the_same_however_they_are_stored(tmp_path):
    loose_images(tmp_path / "data", 3)
    (tmp_path / "data" / "image0.png").rename(tmp_path / "data" / "e\u0301.png")
    rows = ["\xe9.png,caf\xe9", "image1.png,cafe\u0301", "image2.png,tea"]
    write(tmp_path / "data" / "labels.csv", "\n".join(rows))
    assert load(tmp_path / "data").class_names == ("caf\xe9", "tea")
