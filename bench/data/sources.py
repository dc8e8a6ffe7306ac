"""Finding a data set from `data.name` and `--data`."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from bench.core.cli import print_stderr
from bench.core.config import NOT_DOWNLOADED, OWN_PREFIX, Data
from bench.core.errors import BadInput, error_summary, unknown_name_error
from bench.core.failures import raise_if_device_failure
from bench.core.migrate import is_users_svhn
from bench.core.preparation import Preparation
from bench.core.progress import show_progress
from bench.data import readers
from bench.data.cache import Cache
from bench.data.catalog import CATALOG, published_list
from bench.data.copies import extra_without_copies, without_copies
from bench.data.corruptions import with_corruptions
from bench.data.dataset import Dataset, Images, fingerprint_of
from bench.data.folders import is_label_file, read_folders
from bench.data.npz import read_extra, read_npz
from bench.records.specs import DataInfo


@dataclass(frozen=True)
class DataSource:
    name: str  # as a record holds it: a name from the catalogue, or ./NAME for the user's own
    path: Path  # of the data set's own folder or file
    resize: int | None = None  # the side that a folder's images are brought to
    extra: Path | None = None  # a file of further images to train on
    classes: tuple[str, ...] | None = None  # as in `data.classes`
    drop_copies: bool = False
    preparation: Preparation | None = None  # a published model's own resize and crop

    @classmethod
    def find(cls, name: str, root: Path, resize: int | None = None) -> "DataSource":
        """Return where the named data is. `root` is a torchvision-style root, or the data set's own folder or file."""
        root = root.absolute()
        source = cls._located(name, root)
        if resize and not source.has_image_files:
            raise BadInput(f"data.resize is for folders of image files, and {name} is not one: leave it out")
        return replace(source, resize=resize)

    @classmethod
    def _located(cls, name: str, root: Path) -> "DataSource":
        candidates = [Path(name).expanduser().absolute(), root / name]
        if root.name == Path(name).name:
            candidates.append(root)
        if name in CATALOG and not is_users_svhn(name, candidates):
            return cls(name, _own_folder(name, root))
        for path in candidates:
            if name and path.exists():
                return cls(OWN_PREFIX + path.resolve().name, path.resolve())
        if Path(name).suffix or "/" in name:
            raise BadInput(f"there is no data at {name}, here or under {root}: check the path, or give --data")
        raise unknown_name_error("data set", name, CATALOG)

    @classmethod
    def recorded(cls, name: str, root: Path, resize: int | None = None) -> "DataSource":
        """Return the data that a record names. It has no path, so the user's own is looked for under `root` first."""
        if name not in CATALOG and (root / name).exists():
            return cls.find(str(root / name), root, resize)
        return cls.find(name, root, resize)

    def read_as(self, settings: Data) -> "DataSource":
        """Return the source with a recipe's choice of classes and of copies."""
        if settings.classes and not self.has_image_files:
            raise BadInput(f"data.classes is for image files, and {self.name} has none: set data.classes=none")
        return replace(self, classes=settings.classes, drop_copies=settings.drop_copies)

    @property
    def is_public(self) -> bool:
        """Whether it is a published data set, whose few known duplicates are part of every result on it."""
        return self.name in CATALOG or bool(published_list(self.classes))

    @property
    def has_image_files(self) -> bool:
        if self.name in CATALOG:
            return isinstance(self._reader(), readers.ImageFolders)
        return not self.path.is_file() or is_label_file(self.path)

    @property
    def is_present(self) -> bool:
        return self._reader().is_present() if self.name in CATALOG else self.path.exists()

    def expected_info(self) -> DataInfo:
        """Return the catalogue's sizes, for data that is still to be downloaded."""
        sizes = {key: value for key, value in vars(CATALOG[self.name]).items() if key in DataInfo.model_fields}
        if self.resize:
            sizes["shape"] = (sizes["shape"][0], self.resize, self.resize)
        return DataInfo(fingerprint=NOT_DOWNLOADED, subsets="first", **sizes)

    def fetch(self) -> None:
        """Download the data, unless it is there. If that fails, the error says how to do it by hand."""
        if self.is_present:
            return
        root = self.path.parent
        reader = self._reader()
        print_stderr(f"Downloading {self.name} to {root}")
        try:
            with redirect_stdout(sys.stderr):
                reader.download()
        except (OSError, RuntimeError, EOFError) as error:
            raise_if_device_failure(error)
            steps = "".join(f"\n  {url}\n    as {path.absolute()}" for url, path in reader.archives().items())
            raise BadInput(
                f"{self.name} is not in {root}, and could not be downloaded ({error_summary(error)}). "
                f"Point --data at a folder that has it, or fetch it elsewhere and save{steps}"
            ) from None

    def load(self, *, cache: bool = True) -> Dataset:
        """Return the data. With `cache`, image files that have to be decoded are cached for the next time."""
        with show_progress(f"Reading {self.name}"):
            dataset = self._read(cache)
        if self.drop_copies:
            dataset = without_copies(dataset)
        return replace(dataset, extra=_read_extra(self.extra, dataset, self.drop_copies)) if self.extra else dataset

    def _read(self, cache: bool) -> Dataset:
        if not self.is_present:
            raise BadInput(f"{self.name} is not at {self.path}: point --data at the folder that has it")
        if self.name in CATALOG:
            return with_corruptions(self._reader(cache).read(), self.name, self.path.parent)
        if self.has_image_files:
            return read_folders(self.path, self.resize, cache=cache, classes=self.classes, preparation=self.preparation)
        return read_npz(self.path)

    def _reader(self, cache: bool = True) -> readers.Reader:
        entry = CATALOG[self.name]
        return getattr(readers, entry.reader)(entry, self.path, self.resize, cache, self.classes)


def _read_extra(file: Path, dataset: Dataset, drop_copies: bool) -> Images:
    extra = read_extra(file, dataset)
    return extra_without_copies(extra, dataset) if drop_copies else extra


def _own_folder(name: str, root: Path) -> Path:
    folder = CATALOG[name].folder
    marker = CATALOG[name].marker
    if (root / folder).exists():
        return root / folder
    if root.name == folder or (marker and (root / marker).exists()):
        return root
    if root.parent.name == folder and root.name == "raw":  # as MNIST is unpacked
        return root.parent
    return root / folder


@lru_cache(maxsize=1)
def load_matching(source: DataSource, info: DataInfo) -> Dataset:
    """Return the data that a run was planned on. A worker keeps it for its next run."""
    # Listing a million files on a shared disk takes minutes, and the cache stores its fingerprint.
    for cached in Cache(source.path, source.resize, source.classes).stored():
        dataset = without_copies(cached) if source.drop_copies else cached
        if dataset.info.fingerprint == info.fingerprint:
            return dataset
    dataset = source.load()
    if dataset.info.fingerprint != info.fingerprint:
        raise BadInput(f"{source.path} is not the data that this run was launched with: restore it, or give --data")
    return dataset


def with_matching_extra(dataset: Dataset, file: Path, fingerprint: str, drop_copies: bool) -> Dataset:
    """Return the data with the extra images that a run was planned on."""
    extra = _read_extra(file, dataset, drop_copies)
    if fingerprint_of([extra]) != fingerprint:
        raise BadInput(f"{file} has changed since this run was launched: restore it, or launch again for new runs")
    return replace(dataset, extra=extra)
