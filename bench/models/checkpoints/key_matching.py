"""Finding a network's weights in a checkpoint by their names and shapes, wherever in it they are."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from bench.core.formatting import first_few
from bench.models.checkpoints.metadata import ACCURACY, standardisations
from bench.models.checkpoints.reader import CheckpointItem

WRAPPERS = ("module", "_orig_mod")
TOP = "top"  # the name of weights that are under no key
COUNTER = "num_batches_tracked"
# Tensors that take no part in a forward pass. The TRADES code builds sub_block1 of its WideResNet and never runs it.
BOOKKEEPING = re.compile(
    rf"(^|\.)({COUNTER}|n_averaged|num_updates|decay|initted|(global_)?step|epoch)$"
    r"|(^|\.)(total_ops|total_params|n_classes|num_classes)$"
    r"|(^|\.)(sub_block1|criterion|loss|loss_fn)\."
)
# Torch's two forms of weight normalisation.
RENAMED = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}


@dataclass
class WeightsCopy:
    """The tensors behind one prefix that have the network's names."""

    prefix: str
    found: dict[str, CheckpointItem] = field(default_factory=dict)  # by the network's names
    lacking: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    untied: list[str] = field(default_factory=list)  # one tensor in the network, and different ones here
    extra: list[str] = field(default_factory=list)  # behind the prefix, and unknown to the network
    beside: list[str] = field(default_factory=list)  # in the same state dict, but outside the prefix

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".") or TOP

    @property
    def weights(self) -> dict[str, Tensor]:
        return {name: entry.value for name, entry in self.found.items()}

    @property
    def holders(self) -> set[str]:
        return {entry.holder for entry in self.found.values() if entry.name.startswith(self.prefix)}

    @property
    def problems(self) -> list[str]:
        """Why it does not fit, as phrases that follow "it"."""
        kinds = {"lacks": self.lacking, "has the extra": self.extra, "has another shape for": self.misshapen}
        kinds["has different values for the shared"] = self.untied
        return [f"{problem} {first_few(names)}" for problem, names in kinds.items() if names]

    def equals(self, other: "WeightsCopy") -> bool:
        """Return whether two copies that fit would give the same network."""
        theirs = other.weights
        shared = [(tensor, theirs[name]) for name, tensor in self.weights.items() if name in theirs]
        return all(torch.equal(a.float(), b.float()) for a, b in shared if a.is_floating_point())


def find_copies(
    network: nn.Module, entries: Sequence[CheckpointItem], replaceable: Collection[str] = ()
) -> list[WeightsCopy]:
    """Return every copy of the weights that fits. If none does, return the nearest miss, which has `problems`.

    A copy fits although it lacks the `replaceable` tensors, or has them for another number of outputs.
    """
    state = network.state_dict(keep_vars=True)
    aliases = defaultdict(list)  # safetensors stores a shared tensor under only one of its names
    for name, tensor in state.items():
        aliases[id(tensor)].append(name)
    constants = {entry.name for each in standardisations(own_entries(network)) for entry in each.entries}
    # Old checkpoints lack the counter, which evaluation never reads. A normaliser is made with its constants.
    needed = [name for name in state if not name.endswith(COUNTER) and name not in constants]
    tensors = [entry for entry in entries if isinstance(entry.value, Tensor)]
    if not any(name.endswith("_mask") and f"{name.removesuffix('_mask')}_orig" in state for name in state):
        tensors = _with_masks_applied(tensors)
    misses = []
    for wrapper in _wrappers(needed):
        copies = _by_prefix({name.removeprefix(wrapper): name for name in state}, tensors)
        copies += _parameter_lists(network, tensors)
        for copy in copies:
            _fill_in_aliases(copy, aliases.values())
            copy.lacking = [name for name in needed if name not in copy.found and name not in replaceable]
            copy.misshapen = [
                f"{name} ({list(tensor.shape)}, not {list(state[name].shape)})"
                for name, tensor in copy.weights.items()
                if not _has_shape(tensor, state[name], any_length=name in replaceable) and not name.endswith(COUNTER)
            ]
        _fill_in_buffers(network, copies)
        _record_unused(copies, tensors)
        if fitting := [copy for copy in copies if not copy.problems]:
            return fitting
        misses += copies
    unrelated = WeightsCopy("", lacking=needed, extra=[entry.name for entry in tensors])
    return [min(misses, key=lambda copy: len(copy.lacking + copy.misshapen), default=unrelated)]


def _with_masks_applied(tensors: Sequence[CheckpointItem]) -> list[CheckpointItem]:
    """Replace each NAME_orig and NAME_mask, as torch.nn.utils.prune stores a weight, with their product."""
    found = {entry.name: entry for entry in tensors}
    for entry in tensors:
        name = entry.name.removesuffix("_orig")
        mask = found.get(f"{name}_mask")
        if name != entry.name and mask and mask.value.shape == entry.value.shape:
            del found[entry.name], found[mask.name]
            found[name] = replace(entry, name=name, value=entry.value * mask.value)
    return list(found.values())


def _fill_in_aliases(copy: WeightsCopy, aliases: Iterable[Sequence[str]]) -> None:
    """Give each tensor that the network has under several names to all of them."""
    for names in aliases:
        if stored := [copy.found[name] for name in names if name in copy.found]:
            if not all(torch.equal(entry.value, stored[0].value) for entry in stored[1:]):
                copy.untied.append(" and ".join(names))
            for name in names:
                copy.found.setdefault(name, stored[0])


def _has_shape(tensor: Tensor, own: Tensor, *, any_length: bool) -> bool:
    return tensor.shape[1:] == own.shape[1:] if any_length else tensor.shape == own.shape


def own_entries(network: nn.Module) -> list[CheckpointItem]:
    """Return the network's own state, as if it had been read from a file."""
    return [CheckpointItem(name, tensor) for name, tensor in network.state_dict().items()]


def bare(name: str) -> str:
    """Return a name without the parts that DataParallel and torch.compile add."""
    name = ".".join(part for part in name.split(".") if part not in WRAPPERS)
    for new, old in RENAMED.items():
        name = name.replace(new, old)
    return name


def _wrappers(names: Sequence[str]) -> Iterator[str]:
    """Yield the prefixes that all the network's names share, from none up. The file may be of the inner network."""
    shared = os.path.commonprefix([name.split(".")[:-1] for name in names])  # noqa: RUF071
    for length in range(len(shared) + 1):
        yield "".join(f"{part}." for part in shared[:length])


def _by_prefix(names: Mapping[str, str], tensors: Sequence[CheckpointItem]) -> list[WeightsCopy]:
    """Group tensors by what stands before one of `names`, which maps the file's names to the network's."""
    loose = {bare(name): own for name, own in names.items()}
    copies: dict[str, WeightsCopy] = {}
    for entry in tensors:
        parts = entry.name.split(".")
        for start, first in enumerate(parts):
            rest = ".".join(parts[start:])
            name = names.get(rest) or (None if first in WRAPPERS else loose.get(bare(rest)))
            if name:
                prefix = entry.name.removesuffix(rest)
                copies.setdefault(prefix, WeightsCopy(prefix)).found[name] = entry
    return list(copies.values())


def _parameter_lists(network: nn.Module, tensors: Sequence[CheckpointItem]) -> list[WeightsCopy]:
    """Return the lists that have the shapes of the network's parameters, in order. Some averages are kept so."""
    lists = defaultdict(list)
    for entry in tensors:
        if entry.name.rpartition(".")[2].isdecimal():
            lists[entry.holder].append(entry)
    parameters = dict(network.named_parameters())
    shapes = [parameter.shape for parameter in parameters.values()]
    return [
        WeightsCopy(f"{holder}." if holder else "", dict(zip(parameters, items, strict=True)))
        for holder, items in lists.items()
        if [item.value.shape for item in items] == shapes
    ]


def _fill_in_buffers(network: nn.Module, copies: Sequence[WeightsCopy]) -> None:
    """Complete each average of the parameters alone with the buffers of the file's first whole copy."""
    whole = next((copy for copy in copies if not copy.problems), None)
    buffers = dict(network.named_buffers())
    for copy in copies:
        if whole and copy.lacking and all(name in buffers for name in copy.lacking):
            copy.found = whole.found | copy.found
            copy.lacking = []


def _record_unused(copies: Sequence[WeightsCopy], tensors: Sequence[CheckpointItem]) -> None:
    """Fill in each copy's `extra` and `beside`: its neighbours that are neither bookkeeping nor another copy."""
    known = {entry.name for copy in copies if not copy.problems for entry in copy.found.values()}
    known |= {entry.name for each in standardisations(tensors) for entry in each.entries}
    left = [
        entry
        for entry in tensors
        if entry.name not in known and not BOOKKEEPING.search(entry.name) and not ACCURACY.search(entry.name)
    ]
    for copy in copies:
        holders = copy.holders
        own = {entry.name for entry in copy.found.values()}
        near = [entry.name for entry in left if entry.holder in holders and entry.name not in own]
        copy.extra = [name.removeprefix(copy.prefix) for name in near if name.startswith(copy.prefix)]
        copy.beside = [name for name in near if not name.startswith(copy.prefix)]
