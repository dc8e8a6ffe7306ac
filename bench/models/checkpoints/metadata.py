"""A checkpoint's metadata: the standardisation of its images, the names of its classes, and its accuracies."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from bench.models.checkpoints.reader import CheckpointItem

MEAN = re.compile(r"(.*[._]|)(means?|mu)", re.IGNORECASE)
STD = re.compile(r"(.*[._]|)(stds?|sds|stddev|sigma)", re.IGNORECASE)
OTHER_STATISTIC = re.compile(r"running|loss|acc|noise|grad|time", re.IGNORECASE)
ACCURACY = re.compile(r"(acc(uracy)?([@_]?1)?|(prec|top)[@_]?1)(_[a-z_]+)?$", re.IGNORECASE)
NOT_CLEAN_TEST = re.compile(
    r"rob|adv|pgd|fgsm|attack|(\b|_)(aa|cw|r|tr)(\b|_)|(\b|_)racc|train|loss|err|top_?[k5]"
    r"|epoch|step|threshold|grad|arg|conf|cfg|hyper",  # these are settings
    re.IGNORECASE,
)
# What a dictionary or a list of class names is called, such as class_to_idx, id2label or classes.
INDEX_OF_NAME = re.compile(r"(.*[._]|)(class|label)(es|s)?(_to_|2)(idx|index|id)", re.IGNORECASE)
NAME_OF_INDEX = re.compile(
    r"(.*[._]|)((idx|index|id)(_to_|2)(class|label)|classes|(class|label)_?names|labels|categories)", re.IGNORECASE
)


@dataclass(frozen=True)
class Standardisation:
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    entries: tuple[CheckpointItem, ...] = field(default=(), compare=False)  # where a file holds the two

    @property
    def flags(self) -> str:
        mean, std = (",".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"--mean {mean} --std {std}"

    def is_close(self, other: "Standardisation") -> bool:
        """Return whether the two differ by no more than rounding to three decimals."""
        return np.allclose(self.mean, other.mean, atol=1e-3) and np.allclose(self.std, other.std, atol=1e-3)


def standardisations(entries: Sequence[CheckpointItem]) -> list[Standardisation]:
    """Return each mean that has a standard deviation beside it, for images in [0, 1]."""
    plausible = [
        entry for entry in entries if not isinstance(entry.value, str) and not OTHER_STATISTIC.search(entry.name)
    ]
    stds = {match[1]: entry for entry in plausible if (match := STD.fullmatch(entry.name))}
    found = []
    for entry in plausible:
        if (match := MEAN.fullmatch(entry.name)) and match[1] in stds:
            pair = entry, stds[match[1]]
            mean, std = (_numbers(each.value) for each in pair)
            if {len(mean), len(std)} <= {1, 3} and min(std) > 0:
                scale = 255 if max(mean) > 1 else 1
                found.append(Standardisation(tuple(x / scale for x in mean), tuple(x / scale for x in std), pair))
    return found


def accuracies(entries: Sequence[CheckpointItem]) -> dict[str, float]:
    """Return the stored figures that may be the clean accuracy on unseen images, in percent and by name."""
    found = {}
    for entry in entries:
        is_number = not isinstance(entry.value, bool | str)
        if ACCURACY.search(entry.name) and not NOT_CLEAN_TEST.search(entry.name) and is_number:
            values = _numbers(entry.value)
            if len(values) == 1 and 0 < values[0] <= 100:
                found[entry.name] = values[0] if values[0] > 1 else 100 * values[0]
    return found


def class_names(entries: Sequence[CheckpointItem]) -> list[str]:
    """Return the names that the file gives the outputs, in order. A dictionary by name is preferred to a list."""
    by_name: dict[str, dict[str, str]] = defaultdict(dict)
    by_index: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        key = entry.name.removeprefix(f"{entry.holder}.")
        if isinstance(entry.value, int | str | Tensor) and INDEX_OF_NAME.fullmatch(entry.holder):
            by_name[entry.holder][f"{entry.value}"] = key
        elif isinstance(entry.value, str) and NAME_OF_INDEX.fullmatch(entry.holder):
            by_index[entry.holder][key] = entry.value
    for names in (*by_name.values(), *by_index.values()):
        indices = [str(index) for index in range(len(names))]
        if names.keys() == set(indices):
            return [names[index] for index in indices]
    return []


def _numbers(value: object) -> list[float]:
    return value.flatten().tolist() if isinstance(value, Tensor) else np.ravel(np.array(value, float)).tolist()
