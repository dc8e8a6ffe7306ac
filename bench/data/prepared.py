"""A folder's test images, resized and cropped as a published model's own settings say."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from bench.core.formatting import pluralize
from bench.core.preparation import Preparation
from bench.data.cache import read_image
from bench.data.dataset import Dataset
from bench.data.folders import _find_splits, _left_out, _numbered, read_folders
from bench.data.layouts import TEST_SPLITS
from bench.data.mapped import MappedImages
from bench.data.sources import DataSource


@dataclass(frozen=True, kw_only=True)
class PreparedSource(DataSource):
    """It can only be scored on, so no training image is decoded."""

    preparation: Preparation

    def load(self, *, cache: bool = True) -> Dataset:
        splits = _find_splits(self.path, ())
        train = splits.get("train", [])
        test = next((splits[name] for name in TEST_SPLITS if splits.get(name)), [])
        names = sorted({name for _, name in train or test})
        if len(names) < 2 or not test:
            return read_folders(self.path, None, cache=False)  # which says what is wrong
        if all(map(str.isdecimal, names)) and not all(name in file.parent.parts for file, name in train or test):
            names.sort(key=int)
        notes = _left_out(self.path, {file for file, _ in train + test}, ())
        files, labels = zip(*_numbered(test, names), strict=True)
        shape = (len(files), *self._decoded(files[0])[0].shape)
        with tempfile.TemporaryFile() as store:  # a map outlives its file
            is_grey = True
            transparent = 0
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                for image, is_transparent in pool.map(self._decoded, files):
                    transparent += is_transparent
                    is_grey = is_grey and bool((image == image[..., :1]).all())
                    store.write(image.tobytes())
            store.flush()
            pixels = np.memmap(store, np.uint8, "r", shape=shape)
        if transparent:
            notes += (f"The transparent parts of {pluralize(transparent, 'image')} are taken to be black.",)
        images = MappedImages.from_arrays(pixels[..., :1] if is_grey else pixels, np.array(labels))
        return Dataset(images[:0], images, len(names), notes=notes, class_names=tuple(names)).shuffled()

    def _decoded(self, file: Path) -> tuple[np.ndarray, bool]:
        pixels, is_transparent = read_image(file, None)
        return np.asarray(self.preparation.apply(Image.fromarray(pixels))), is_transparent
