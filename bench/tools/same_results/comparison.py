"""Comparing the old and the new code of a method on miniatures of its rows, here and now, each in a new process."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from os import environ

import torch

from bench.core.formatting import format_setting
from bench.core.progress import show_progress
from bench.data.dataset import Dataset, Images
from bench.launch.child_process import ChildProcess, ProcessDied
from bench.planning.pass_counts import NetworkSize
from bench.planning.planner import Plan
from bench.plugins.sources import UserCode
from bench.records.method_code import MethodCode
from bench.records.specs import SameResults, Spec
from bench.records.versions import versions
from bench.tools.same_results.blind_spots import TracedCode, blind_spot
from bench.tools.same_results.loading import load_version
from bench.tools.same_results.miniature import EpochResult, Miniature, Version, batch_size, train_miniature

# One thread adds in one order.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Agreement:
    record: SameResults
    other_state: list[str]  # the method's attributes that a paused run would hand to the new code wrongly


class Comparison:
    """Compares rows of one plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def compare(self, copy: MethodCode, rows: Sequence[tuple[Spec, Spec]]) -> list[Agreement | str]:
        """Return for each row of one method, as it is stored and as it is planned, an agreement or why it has none."""
        today = rows[0][1]
        new = Version(self._plan.method_source(today), self._plan.code(today))
        old = Version(_in_place_of(copy.source, new.source), copy.code)
        # Both get the stored run's recipe, since a budget may give the new code another length.
        edited = [with_settings(stored, planned) for stored, planned in rows]
        before = self._train("old", old, [stored for stored, _ in rows])
        after = self._train("new", new, edited)
        return [_verdict(old, new, *pair) for pair in zip(before, after, strict=True)]

    def _train(self, which: str, version: Version, specs: Sequence[Spec]) -> list[Miniature | str]:
        results: list[Miniature | str] = []
        with closing(ChildProcess(environ | ENVIRONMENT)) as process, show_progress("Loading the code") as set_step:
            try:
                cause = process.call(load_version, version.source)
                for spec in () if cause else specs:
                    set_step(f"Training a miniature of {spec.row.name} with the {which} code")
                    results.append(process.call(train_miniature, version, spec, self._images(spec), self._features))
            except ProcessDied as death:
                cause = f"its process {death}"
        results += [str(cause)] * (len(specs) - len(results))
        return [f"the {which} code fails in a miniature: {each}" if isinstance(each, str) else each for each in results]

    def _images(self, spec: Spec) -> Images:
        train = self._dataset.train
        few = train[torch.arange(3 * batch_size(spec)) % len(train)]
        return Images(few.pixels, few.labels)

    @cached_property
    def _dataset(self) -> Dataset:
        return self._plan.source.load()

    @cached_property
    def _features(self) -> int:
        return NetworkSize.of(self._plan.network(), self._plan.specs[0].data.shape).features


def with_settings(stored: Spec, planned: Spec) -> Spec:
    """Return a stored run's spec with the settings that its method has today."""
    return stored.model_copy(update={"row": stored.row.model_copy(update={"settings": planned.row.settings})})


def _in_place_of(old: UserCode, new: UserCode) -> UserCode:
    """Return the old code under the paths of the new, so that it finds any data beside its files."""
    files = {name: module.file for name, module in new.modules.items()} | {old.main: new.file}
    modules = {name: each.model_copy(update={"file": files.get(name, each.file)}) for name, each in old.modules.items()}
    return UserCode(main=old.main, modules=modules)


def _verdict(old: Version, new: Version, before: Miniature | str, after: Miniature | str) -> Agreement | str:
    if isinstance(before, str):
        return before
    if isinstance(after, str):
        return after
    if cause := _difference(before, after) or blind_spot(TracedCode(old.source, before), TracedCode(new.source, after)):
        return cause
    record = SameResults(
        old_code=old.code,
        new_code=new.code,
        epochs=len(after.epochs),
        batches=after.batches,
        versions=versions("train", "torch"),
    )
    names = (before.state.keys() | after.state.keys()) - (before.settings.keys() ^ after.settings.keys())
    return Agreement(record, sorted(name for name in names if before.state.get(name) != after.state.get(name)))


def _difference(before: Miniature, after: Miniature) -> str | None:
    old, new = (each.traits | each.settings for each in (before, after))
    for key in old:
        if key in new and old[key] != new[key]:
            return f"the old code has {format_setting(key, old[key])} and the new code {format_setting(key, new[key])}"
    for epoch, results in enumerate(zip(before.epochs, after.epochs, strict=True), 1):
        if differing := [name for name, one, other in zip(EpochResult._fields, *results, strict=True) if one != other]:
            return f"the miniatures differ in epoch {epoch} of {len(after.epochs)}, in their {', '.join(differing)}"
    return None
