"""Refusing an argument of the wrong kind for a function of `bench.api`, with what the function takes instead."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from numbers import Integral, Number, Real
from os import PathLike
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_args

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, Dataset

from bench.core.errors import BadInput

P = ParamSpec("P")
T = TypeVar("T")

PATH = str | PathLike


class Kind(NamedTuple):
    """The types that an argument may have, and those in words."""

    types: Any
    words: str
    items: "Kind | None" = None  # if it is a list or a dict, the kind of each value in it


VALUE = Kind(
    PATH | Number | np.generic | None,
    "numbers, names and paths. A Dataset goes in the argument `dataset`, and a class or a function in a .py file",
)
SETTING = Kind(VALUE.types | list | tuple, VALUE.words, VALUE)
FLAG = Kind(bool | np.bool_, "True or False")
COUNT = Kind(Integral, "a whole number")
WHOLE_NUMBERS = Kind(Iterable, "a list of whole numbers", Kind(Integral, "a list of whole numbers"))
ATTACK = Kind(str, 'names such as "pgd20", and "FILE.py:FUNCTION" for your own')
DATASET = Kind(PATH | Dataset, "the name of a data set, a path, or one torch Dataset")
TWO_DATASETS = "the name of a data set, a path, or two torch Datasets as (train, test)"
EPS = Kind(str | Real, 'a number, or a fraction such as "8/255"')

# By the name of the argument.
KINDS = {
    "attacks": Kind(Iterable | str, f"a list of {ATTACK.words}", ATTACK),
    "checkpoint": Kind(str, '"best" or "last"'),
    "data": Kind(PATH, "the path of the folder that data sets are in. A Dataset goes in the argument `dataset`"),
    "dataset": DATASET,
    "eps": EPS,
    "grid": Kind(str, 'one string of names joined by commas, such as "fgsm,n-fgsm"'),
    "model": Kind(nn.Module, "an instance of torch.nn.Module, such as api.load_model returns"),
    "name": ATTACK,
    "new_defaults": FLAG,
    "norm": Kind(str, '"linf" or "l2"'),
    "outputs": WHOLE_NUMBERS,
    "plugins": Kind(
        Iterable,
        "a list of paths of .py files",
        Kind(PATH, "paths of .py files, since workers load a method from its file"),
    ),
    "protocol": Kind(PATH, "the name of a packaged protocol, or the path of a TOML file"),
    "redo": FLAG,
    "same_results": FLAG,
    "resize": COUNT,
    "results": Kind(PATH, "the path of a folder"),
    "run": Kind(PATH, "the path of a run's folder"),
    "seeds": WHOLE_NUMBERS,
    "settings": Kind(Mapping, 'a dict such as {"train.epochs": 30}', SETTING),
    "size": COUNT,
    "source": Kind(DATASET.types, f"a run's folder, {DATASET.words}"),
    "split": Kind(str, '"train", "val" or "test"'),
    "sweep": Kind(Mapping, 'a dict such as {"train.lr": [0.1, 0.2]}', Kind(Iterable, "a list of values", SETTING)),
    "workers": COUNT,
}
MODEL_OR_RUN = Kind(nn.Module | PATH, "an instance of torch.nn.Module, or the path of a run's folder")
TRAINING_DATA = Kind(PATH | tuple | list, TWO_DATASETS, Kind(Dataset, TWO_DATASETS))


def checks_arguments(**own: Kind) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function raise BadInput for an argument of the wrong kind, as KINDS or `own` give it by its name.

    The function gets a list in place of any other iterable, such as a range, an array or a generator.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        kinds = {name: (KINDS | own)[name] for name in signature.parameters}

        @wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            bound = signature.bind(*args, **kwargs)
            for name, value in bound.arguments.items():
                parameter = signature.parameters[name]
                if parameter.kind is parameter.VAR_POSITIONAL:
                    bound.arguments[name] = tuple(_checked(name, each, kinds[name]) for each in value)
                elif value is not parameter.default:
                    bound.arguments[name] = _checked(name, value, kinds[name])
            return function(*bound.args, **bound.kwargs)

        return checked

    return decorate


def _checked(name: str, value: Any, kind: Kind) -> Any:
    if kind.types is Iterable and isinstance(value, str):
        raise BadInput(f"{name} takes {kind.words}, and was given the string {value!r}: a list of one is [{value!r}]")
    if not _has_types(value, kind.types):
        given = f"the class {value.__name__}" if isinstance(value, type) else f"a Python {type(value).__name__}"
        hint = ". A DataLoader has its Dataset in .dataset" if isinstance(value, DataLoader) else ""
        raise BadInput(f"{name} was given {given}, but takes {kind.words}{hint}")
    if kind.items and isinstance(value, Mapping):
        return {str(key): _checked(str(key), each, kind.items) for key, each in value.items()}
    if kind.items and _is_list_like(value):
        return [_checked(name, each, kind.items) for each in value]
    return value


def _has_types(value: Any, types: Any) -> bool:
    if types is Integral and isinstance(value, bool):
        return False
    takes_lists = Iterable in (types, *get_args(types))
    return _is_list_like(value) if takes_lists and not isinstance(value, str) else isinstance(value, types)


def _is_list_like(value: Any) -> bool:
    is_scalar_array = getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not (isinstance(value, str | bytes | Mapping) or is_scalar_array)
