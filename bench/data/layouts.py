"""What to tell a user whose data is in a form that is not read."""

import zipfile
from pathlib import Path

from bench.core.errors import BadInput

TEST_SPLITS = ("test", "val", "valid", "validation")  # the first that has labels is scored
SPLITS = ("train", *TEST_SPLITS)
LAYOUTS = (
    "These layouts are read: folders of images as train/CLASS/ with test/CLASS/ or val/CLASS/; images with a CSV file "
    "of their names and labels; and an .npz file from np.savez with x_train, y_train, x_test and y_test, or with "
    "MedMNIST's keys. Scoring needs only the test images."
)
CONTAINERS = {
    "an archive, which must be unpacked first": (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"),
    "a file from torch.save": (".pt", ".pth"),
    "a Python pickle": (".pkl", ".pickle", ".p"),
    "a single NumPy array": (".npy",),
    "an HDF5 file": (".h5", ".hdf5"),
    "a MATLAB file": (".mat",),
    "a Parquet table": (".parquet",),
    "an Arrow table": (".arrow", ".feather"),
    "a TFRecord file": (".tfrecord", ".tfrecords"),
    "an LMDB database": (".mdb", ".lmdb"),
    "an FFCV file": (".beton", ".ffcv"),
    "a safetensors file": (".safetensors",),
    "a spreadsheet": (".xlsx", ".xls", ".ods"),
    "a JSON file": (".json", ".jsonl"),
    "an IDX file": ("-ubyte",),
}


def container_kind(file: Path) -> str | None:
    """Return what a file's name says that it is, if that is a container which is not read."""
    return next((kind for kind, endings in CONTAINERS.items() if file.name.lower().endswith(endings)), None)


def refuse_other_container(file: Path) -> None:
    """Raise BadInput unless the file holds NumPy arrays, or is named as if it did."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if all(name.endswith(".npy") for name in archive.namelist()):
                return
    if file.suffix.lower() != ".npz":
        raise BadInput(f"{file} is {container_kind(file) or 'not a data set of a known kind'}. {LAYOUTS}")
