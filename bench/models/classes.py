"""Deciding which of a network's outputs stands for each class of the data."""

import re
from collections.abc import Sequence
from importlib.util import find_spec

from bench.core.errors import BadInput

IMAGENET_CLASSES = 1000
FIX = (
    "Give the output of each class, in the data's order and counted from 0, as in --outputs 3,8. In a list or in "
    "Python, that is `outputs`"
)


def outputs_of_classes(
    outputs: int, classes: int, names: Sequence[str], stored: Sequence[str], given: Sequence[int]
) -> tuple[list[int], str]:
    """Return the output of each class, and what showed it. Raise BadInput if that would be a guess.

    Args:
        outputs: How many the network has.
        classes: How many the data has.
        names: The data's names for its classes, if it has any.
        stored: The checkpoint's names for its outputs, if it has any.
        given: The user's own answer, if there is one.
    """
    if outputs < classes:
        listed = f" ({', '.join(names[:3])} and so on)" if names else ""
        raise BadInput(f"the network has {outputs} outputs, and the data {classes} classes{listed}: check --dataset")
    if given:
        if {len(given), len(set(given))} != {classes} or not set(given) <= set(range(outputs)):
            raise BadInput(f"--outputs needs {classes} different numbers from 0 to {outputs - 1}, one for each class")
        return list(given), "--outputs"
    if len(stored) != outputs or all(re.fullmatch(r"LABEL_\d+", name) for name in stored):
        stored = ()
    matched = [_output_named(name, stored) for name in names] if stored else []
    known = [output for output in matched if output is not None]
    if len(set(known)) == classes:
        return known, "the class names that come with the weights"
    if outputs == classes:
        if moved := [names[label] for label, output in enumerate(matched) if output not in (None, label)]:
            raise BadInput(
                f"the weights have the class {moved[0]!r} at another output than the data, and do not name "
                f"all of the data's classes. {FIX}"
            )
        return list(range(classes)), ""
    if outputs == IMAGENET_CLASSES and (found := _imagenet_outputs(names, stored)):
        return found, "their WordNet IDs"
    numbers = [int(name) for name in names if name.isdecimal()]
    # Classes that are counted from 0 or 1 may have been numbered afresh.
    is_counted = sorted(numbers) in (list(range(classes)), list(range(1, classes + 1)))
    has_other_numbers = any(name.isdecimal() for name in stored)
    if len(set(numbers)) == classes and max(numbers) < outputs and not is_counted and not has_other_numbers:
        return numbers, "their numbers"
    raise BadInput(
        f"the network has {outputs} outputs and the data {classes} classes, and no names show which outputs those "
        f"are: check --dataset. {FIX}"
    )


def _output_named(name: str, stored: Sequence[str]) -> int | None:
    """Return the one output with this name. Spelling may differ in case and spaces, or be one of several synonyms."""
    for found in (
        [output for output, each in enumerate(stored) if each == name],
        [output for output, each in enumerate(stored) if _plain(each) == _plain(name)],
        [output for output, each in enumerate(stored) if _plain(name) in map(_plain, each.split(","))],
    ):
        if found:
            return found[0] if len(found) == 1 else None
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _imagenet_outputs(names: Sequence[str], stored: Sequence[str]) -> list[int]:
    """Return the usual output of each WordNet ID, unless one is not ImageNet's or the stored names disagree."""
    if not (names and all(re.fullmatch(r"n\d{8}", name) for name in names)):
        return []
    if not find_spec("timm"):
        raise BadInput(f"ImageNet's WordNet IDs are read from timm: pip install '.[timm]'. {FIX}")
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo()
    usual = {name: output for output, name in enumerate(imagenet.label_names())}
    if not usual.keys() >= set(names):
        return []
    for name in names if stored else ():
        synonyms = imagenet.label_name_to_description(name).split(",")
        if not any(_plain(synonym) in _plain(stored[usual[name]]) for synonym in synonyms):
            return []
    return [usual[name] for name in names]
