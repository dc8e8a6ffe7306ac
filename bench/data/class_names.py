"""The names of a data set's classes, for readers. Nothing is matched or hashed by them."""

from bench.data.catalog import CATALOG
from bench.data.dataset import Dataset
from bench.data.sources import DataSource
from bench.data.torch_datasets import stored_class_names


def class_names(source: DataSource | None, dataset: Dataset) -> tuple[str, ...]:
    """Return a name for each label, which is its number where no other is known. `source` is where the data is."""
    published = _published_names(source, dataset) if source else ()
    return published or dataset.class_names or tuple(map(str, range(dataset.classes)))


def _published_names(source: DataSource, dataset: Dataset) -> tuple[str, ...]:
    entry = CATALOG.get(source.name)
    if entry and entry.reader == "Cifar":
        from torchvision import datasets

        return tuple(getattr(datasets, str(entry.torchvision))(source.path.parent, train=False).classes)
    if not entry and not source.has_image_files:
        return stored_class_names(source.path)
    words = source.path / "words.txt"  # Tiny ImageNet's, with a WordNet ID and its synonyms on each line
    if entry and dataset.class_names and words.is_file():
        synonyms = dict(line.split("\t", 1) for line in words.read_text("utf-8").splitlines())
        return tuple(synonyms.get(name, name).partition(",")[0] for name in dataset.class_names)
    return ()
