"""Loading a checkpoint as a model: a file of weights, a model of RobustBench's zoo or a run."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.config import Model, Norm
from bench.core.errors import BadInput, unknown_name_error
from bench.core.formatting import first_few
from bench.core.references import is_file_reference, split_reference
from bench.models.adapter import Adapter, adapt
from bench.models.checkpoints.hub import CONFIG, TRANSFORMERS
from bench.models.checkpoints.key_matching import WeightsCopy, bare, find_copies
from bench.models.checkpoints.metadata import Standardisation, accuracies, class_names, standardisations
from bench.models.checkpoints.published import Published, read_published, reading, transformers_network
from bench.models.checkpoints.reader import SAVE_AGAIN, CheckpointItem, classes_named, read_entries
from bench.models.checkpoints.reference import (
    CheckpointFile,
    CheckpointRef,
    Origin,
    RunCheckpoint,
    ZooModel,
    content_hash,
)
from bench.models.checkpoints.robustbench import load_zoo_model
from bench.models.libraries import from_timm
from bench.models.small import Shape
from bench.models.weights import load_partial, trained_model
from bench.models.zoo import (
    COLOURS,
    LIBRARIES,
    RESNETS,
    SMALL_NETWORKS,
    build_network,
    check_library_name,
    check_model,
    needs_colour,
    with_preprocessing,
)
from bench.plugins.importer import UserFunction, opened_on_import, register_source
from bench.plugins.opened_files import files_opened
from bench.records.run_folder import RunFolder
from bench.records.specs import DataInfo

# Of several copies, a stored row with no `weights` key was scored with the one under these keys or under none.
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "")
USUAL_MODELS = (*RESNETS, *SMALL_NETWORKS, "wrn-28-10", "wrn-34-10", "wrn-34-20", "wrn-16-8")
AVERAGE = re.compile(r"(^|[._])(ema|swa|wa|(?<!exp_)(?<!square_)(?<!grad_)avg|averaged?|shadow)([._]|$)", re.IGNORECASE)
WEIGHTLESS_LAYER = re.compile(r"torch\.nn\.modules\.(?:activation|pooling)\.(\w+)")
GREY_NOTE = "The model takes colour, so it gets each grey image as three equal channels. Attacks keep them equal."
LIBRARY_NOTE = (
    "The network gets the images at their own size. If its authors enlarged them, give --input-size. If they changed "
    "a layer, give their version as --model FILE.py:FACTORY."
)


@dataclass(frozen=True)
class LoadedModel:
    """A checkpoint's model, with the notes and warnings that belong beside its scores."""

    origin: Origin
    model: nn.Module  # it takes the data's images, in [0, 1]
    shape: Shape  # of the input of the network within it
    outputs: int  # the data's classes come first, and the network may have more
    standardisation: Standardisation = field(default_factory=Standardisation)
    accuracies: dict[str, float] = field(default_factory=dict)  # those that the file stores
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)  # errors about what the user must choose before any scoring
    files: set[Path] = field(default_factory=set)  # that were read to load it
    class_names: tuple[str, ...] = ()  # the data's
    adaptation: dict[str, Any] = field(default_factory=dict)  # as CheckpointRef has it
    is_published: bool = False  # whether a hub's settings gave its standardisation

    @cached_property
    def ref(self) -> CheckpointRef:
        """Its code and the hashes of its files, which identify it and let a worker load the same model."""
        code = None
        if isinstance(self.origin, CheckpointFile) and is_file_reference(self.origin.model):
            code = UserFunction.read(self.origin.model).code
        files = self.files | opened_on_import(code) if code else self.files
        contents = {file: content_hash(file) for file in sorted(files)}
        return CheckpointRef(
            origin=self.origin, code=code, contents=contents, class_names=self.class_names, adaptation=self.adaptation
        )


def load_checkpoint(
    origin: Origin, data: DataInfo, data_name: str, norm: Norm, names: Sequence[str] | None = None
) -> LoadedModel:
    """Return the checkpoint as a model that fits the data, whose classes have `names`, or raise BadInput.

    The zoo is by `data_name` and `norm`.
    """
    # These settings identify a model by what is taken from them, so their files are not recorded.
    published = read_published(origin) if isinstance(origin, CheckpointFile) else None
    with files_opened() as files:
        if isinstance(origin, ZooModel):
            model = load_zoo_model(origin.name, data_name, norm, origin.cache)
            loaded = LoadedModel(origin, model, data.shape, data.classes)
        elif isinstance(origin, RunCheckpoint):
            files.add(origin.run.weights_file(origin.checkpoint))
            model = trained_model(origin.run, origin.checkpoint)
            notes = [GREY_NOTE] if needs_colour(model, data.shape) else []
            loaded = LoadedModel(origin, with_preprocessing(model, data.shape), data.shape, data.classes, notes=notes)
        else:
            files.add(origin.file)
            loaded = load_file(origin, data.shape, data.classes, names or (), published)
        check_model(loaded.model, origin.architecture, data.shape, loaded.outputs)
    if isinstance(origin, CheckpointFile) and origin.model == TRANSFORMERS:
        files = {origin.file, origin.file.with_name(CONFIG)}  # and none that the library reads for itself
    return replace(loaded, files=files)


def load_as_launched(ref: CheckpointRef, run: RunFolder) -> LoadedModel:
    """Load the checkpoint of an external row in a worker, from the code that was read at launch."""
    ref.check_unchanged()
    origin = ref.origin
    if isinstance(origin, CheckpointFile) and ref.code:
        register_source(run.model_file, ref.code)
        origin = origin.model_copy(update={"model": f"{run.model_file}:{split_reference(origin.model)[1]}"})
    shared = run.spec.shared
    loaded = load_checkpoint(origin, run.spec.data, shared.data.name, shared.threat.norm, ref.class_names)
    if loaded.adaptation != ref.adaptation:
        raise BadInput(f"the settings of {origin.title} have changed since this was launched: launch again")
    return loaded


def load_file(
    origin: CheckpointFile, shape: Shape, classes: int, names: Sequence[str] = (), published: Published | None = None
) -> LoadedModel:
    """Return a file of weights as a model for images of `shape`, or raise BadInput with what would fit instead."""
    published = published or Published()
    size = (origin.input_size, origin.input_size) if origin.input_size else published.size
    entries: list[CheckpointItem] = []
    undecided: list[str] = []
    warnings: list[str] = []
    if origin.model == TRANSFORMERS:
        network, copy = transformers_network(origin.file), WeightsCopy("")
    else:
        entries = read_entries(origin.file)
        network, copies = _network_and_copies(origin, entries, (shape[0], *(size or shape[1:])), classes, published)
        copy, undecided = _choose_copy(origin, copies)
        load_partial(network, copy.weights)
        average = _unread_average(copies, entries)
        warnings = _misfit_warnings(origin.file, network, copy.beside or average)
        if average and not origin.weights:
            undecided.append(
                f"{origin.file} holds averaged weights in a form that cannot be read ({first_few(average)}): save them "
                f"as a state_dict, or score the others with --weights {shlex.quote(copy.name)}"
            )
    network.eval()

    in_file = (each for each in standardisations(entries) if each.entries[0].holder == "pretrained_cfg")
    offered = published.standardisation or next(in_file, None)
    used, notes, more = _standardisation(origin, network, copy, entries, offered)
    if not origin.mean:
        undecided += [f"{origin.file}: {warning}" for warning in more]
    is_published = offered is not None and used is offered
    stored_names = class_names(entries) or published.class_names
    network, outputs, adapted = adapt(network, shape, classes, names, stored_names, origin.outputs, size)
    model = with_preprocessing(network, shape, used.mean, used.std) if used else with_preprocessing(network, shape)
    if needs_colour(network, shape):
        notes.append(GREY_NOTE)
        shape = (COLOURS, *shape[1:])
    if origin.model.partition(":")[0] in LIBRARIES and not size:
        notes.append(LIBRARY_NOTE)

    used = used or Standardisation()
    adaptation = network.changes if isinstance(network, Adapter) else {}
    if is_published and used != Standardisation():
        adaptation["standardisation"] = [list(used.mean), list(used.std)]
    if published.timm_options:
        adaptation["options"] = published.timm_options
    return LoadedModel(
        origin,
        model,
        shape,
        outputs,
        used,
        accuracies(entries),
        notes + adapted,
        warnings + more,
        undecided,
        class_names=tuple(names),
        adaptation=adaptation,
        is_published=is_published,
    )


def _misfit_warnings(file: Path, network: nn.Module, unused: Sequence[str]) -> list[str]:
    warnings = []
    if unused:
        warnings.append(f"the file's weights include {first_few(unused)}, which the model does not use")
    if layers := _other_layers(file, network):
        warnings.append(
            f"the file is of a network with {first_few(layers)} layers, which the model does not have: check --model"
        )
    return warnings


def _unread_average(copies: Sequence[WeightsCopy], entries: Sequence[CheckpointItem]) -> list[str]:
    """Return the names of tensors that look like averaged weights, and are in none of the copies."""
    read = {entry.name for copy in copies for entry in copy.found.values()}
    tensors = [entry for entry in entries if isinstance(entry.value, Tensor) and entry.name not in read]
    averaged = [entry for entry in tensors if AVERAGE.search(entry.name)]
    size = sum(tensor.numel() for tensor in copies[0].weights.values())
    is_large = sum(entry.value.numel() for entry in averaged) > size / 2
    return [entry.name for entry in averaged] if is_large else []


def _standardisation(
    origin: CheckpointFile,
    network: nn.Module,
    copy: WeightsCopy,
    entries: Sequence[CheckpointItem],
    published: Standardisation | None,
) -> tuple[Standardisation | None, list[str], list[str]]:
    """Return what goes in front of the network, with notes and warnings about any that the file stores."""
    own = standardisations(_constants(network))
    stored = [each for each in standardisations(entries) if not any(map(each.is_close, own))]
    layers = [each for each in stored if each.entries[0].holder in copy.holders]
    used = Standardisation(origin.mean, origin.std) if origin.mean else None
    if used == Standardisation():
        return used, [], []
    notes = []
    if layers and not used and not own:
        used = layers[0]
        notes.append(f"Images are standardised by the normaliser that the file stores: {used.flags}.")
    if published and not used and not own:
        used = published
        notes.append(f"Images are standardised as the model's published settings say: {used.flags}.")
    warnings = [
        f"the file stores a standardisation that was not applied ({each.entries[0].name}): "
        f"give {each.flags}, or {Standardisation().flags} if the model needs none from outside"
        for each in stored
        if not each.is_close(used or Standardisation())
    ]
    return used, notes, warnings[:1]


def _constants(network: nn.Module) -> list[CheckpointItem]:
    """Return all tensors that the network holds, also those that it does not save."""
    found = []
    for name, layer in network.named_modules():
        held = vars(layer) | dict(layer.named_buffers(recurse=False)) | dict(layer.named_parameters(recurse=False))
        found += [CheckpointItem(f"{name}.{key}", value) for key, value in held.items() if isinstance(value, Tensor)]
    return found


def _other_layers(file: Path, network: nn.Module) -> list[str]:
    """Return the kinds of activation and pooling that a network which was pickled whole has, and `network` lacks."""
    own = {type(layer) for layer in network.modules()}
    # A network that has no layer for these calls their functions.
    functional = {"ReLU", "Softmax", "LogSoftmax", "AdaptiveAvgPool2d"}
    if not any(kind.__module__.endswith(".pooling") for kind in own):
        functional.add("AvgPool2d")
    stored = {found[1] for name in classes_named(file) if (found := WEIGHTLESS_LAYER.fullmatch(name))}
    return sorted(stored - functional - {kind.__name__ for kind in own})


def _network_and_copies(
    origin: CheckpointFile, entries: Sequence[CheckpointItem], shape: Shape, classes: int, published: Published
) -> tuple[nn.Module, list[WeightsCopy]]:
    """Return the network, and the copies of its weights in the file."""
    if not any(isinstance(entry.value, Tensor) for entry in entries):
        raise BadInput(f"{origin.file} holds no weights, and pickled code is never run: {SAVE_AGAIN}")
    misses = []
    for each in _shapes(shape):
        network = _build(origin, each, classes, published)
        copies = find_copies(network, entries)
        misses += copies
        if outputs := _other_outputs(network, copies[0], classes):
            network = _build(origin, each, outputs, published)
            copies = find_copies(network, entries)
        if not copies[0].problems:
            return network, copies
    fix = "Check --model and --dataset, or give the authors' own network as --model FILE.py:FACTORY"
    if others := list(_models_that_fit(entries, shape, classes)):
        fix = f"Its names fit --model {' and '.join(others)}. Any other network is given as --model FILE.py:FACTORY"
    raise BadInput(f"{origin.file} does not fit the model: it {'; it '.join(misses[0].problems)}. {fix}.")


def _build(origin: CheckpointFile, shape: Shape, outputs: int, published: Published) -> nn.Module:
    if not published.timm_options:
        return build_network(Model(name=origin.model), shape, outputs, starting_weights=False)
    name = origin.model.removeprefix("timm:")
    check_library_name("timm", name)
    with reading(origin.file.parent):
        return from_timm(name, shape, outputs, **published.timm_options)


def _other_outputs(network: nn.Module, copy: WeightsCopy, classes: int) -> int | None:
    """Return how many outputs the weights are for, if that is not the number that the network was built with."""
    own = network.state_dict()
    heads = [tensor for name, tensor in copy.weights.items() if own[name].shape[:1] == (classes,) and tensor.ndim]
    return next((len(tensor) for tensor in heads if len(tensor) != classes), None)


def _shapes(shape: Shape) -> list[Shape]:
    """Return what a network for these images may have been built for. Many loaders give grey files three channels."""
    return [shape, (COLOURS, *shape[1:])] if shape[0] == 1 else [shape]


def _models_that_fit(entries: Sequence[CheckpointItem], shape: Shape, classes: int) -> Iterator[str]:
    for name in USUAL_MODELS:
        with suppress(BadInput):  # the images may be too small for it
            with torch.device("meta"):
                network = build_network(Model(name=name), shape, classes)
            if not find_copies(network, entries)[0].problems:
                yield name


def _choose_copy(origin: CheckpointFile, copies: Sequence[WeightsCopy]) -> tuple[WeightsCopy, list[str]]:
    """Return the copy to load. If the user has yet to choose, also return the error that says so."""
    if choice := origin.weights:
        exact = [copy for copy in copies if copy.name == choice]
        within = [copy for copy in copies if f".{choice}." in f".{copy.name}."]
        if not within:
            raise unknown_name_error("copy of the weights", choice, [copy.name for copy in copies])
        copies = exact or within
    if all(copy.equals(copies[0]) for copy in copies[1:]):
        return copies[0], []
    several = (
        f"{origin.file} holds different copies of the weights ({', '.join(copy.name for copy in copies)}): choose one "
        'with --weights NAME, or in a list with weights = "NAME"'
    )
    usual = [copy for key in USUAL_KEYS for copy in copies if bare(copy.prefix).strip(".") in (key, f"0.{key}")]
    if choice or not usual:
        raise BadInput(several)
    return usual[0], [several]
