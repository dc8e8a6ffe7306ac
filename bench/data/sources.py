"""Finding a data set from `data.name` and `--data`."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from bench.common.console import say
from bench.common.errors import BadInput, unknown
from bench.data import standard
from bench.data.catalog import CATALOG
from bench.data.dataset import Dataset
from bench.data.folders import read_folders
from bench.data.npz import read_npz
from bench.schema.records import DataFacts

OWN_PREFIX = "./"


@dataclass(frozen=True)
class Source:
    name: str  # as a record holds it: a name from the catalogue, or ./NAME for the user's own
    path: Path  # of the data set's own folder or file

    @classmethod
    def find(cls, name: str, root: Path) -> "Source":
        """Return where the named data is. `root` is a torchvision-style root, or the data set's own folder or file."""
        root = root.absolute()
        if name in CATALOG:
            return cls(name, _own_folder(name, root))
        candidates = [Path(name).expanduser().absolute(), root / name]
        if root.name == Path(name).name:
            candidates.append(root)
        for path in candidates:
            if name and path.exists():
                return cls(OWN_PREFIX + path.resolve().name, path.resolve())
        if Path(name).suffix or "/" in name:
            raise BadInput(f"there is no data at {name}, here or under {root}: check the path, or give --data")
        raise unknown("data set", name, CATALOG)

    @classmethod
    def recorded(cls, name: str, root: Path) -> "Source":
        """Return the data that a record names. It has no path, so the user's own is looked for under `root` first."""
        if name not in CATALOG and (root / name).exists():
            return cls.find(str(root / name), root)
        return cls.find(name, root)

    @property
    def is_present(self) -> bool:
        if self.name == "tiny-imagenet" or self.name not in CATALOG:
            return self.path.exists()
        return standard.is_present(self.name, self.path.parent)

    def expected_facts(self) -> DataFacts:
        """Return what the catalogue promises of data that is still to be downloaded."""
        sizes = {key: value for key, value in vars(CATALOG[self.name]).items() if key != "folder"}
        return DataFacts(fingerprint="not downloaded", subsets="first", **sizes)

    def fetch(self) -> None:
        """Download the data, unless it is there."""
        if not self.is_present:
            say(f"Downloading {self.name} to {self.path.parent}")
            standard.download(self.name, self.path.parent)

    def load(self, *, cache: bool = True) -> Dataset:
        if not self.is_present:
            raise BadInput(f"{self.name} is not at {self.path}: point --data at the folder that has it")
        if self.name == "digits":
            return standard.read_digits()
        if self.name in standard.TORCHVISION_NAMES:
            return standard.read_torchvision(self.name, self.path.parent)
        return read_folders(self.path, cache=cache) if self.path.is_dir() else read_npz(self.path)


def _own_folder(name: str, root: Path) -> Path:
    folder = CATALOG[name].folder
    if (root / folder).exists():
        return root / folder
    if root.name == folder or (name == "tiny-imagenet" and (root / "wnids.txt").exists()):
        return root
    if root.parent.name == "MNIST" and root.name == "raw":
        return root.parent
    return root / folder


@lru_cache(maxsize=1)
def load_matching(source: Source, facts: DataFacts) -> Dataset:
    """Return the data that a run was planned on. A worker keeps it for its next run."""
    dataset = source.load()
    if dataset.facts.fingerprint != facts.fingerprint:
        raise BadInput(f"{source.path} is not the data that this run was launched with: restore it, or give --data")
    return dataset
