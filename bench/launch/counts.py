"""What one run of a row takes, counted on shapes without data."""

import itertools
import math
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from bench.core.errors import summary
from bench.core.failures import log_fallback, raise_if_device_failure
from bench.data.dataset import training_size
from bench.evaluation import validation
from bench.planning.planner import Plan
from bench.records.specs import Spec
from bench.training.learner import Accounts
from bench.training.loader import Batch
from bench.training.randomness import NoiseSource
from bench.training.trainer import Trainer

META = torch.device("meta")
COUNTED_IMAGES = 2
# Counting runs every pass, so a row with more than this many for a batch is priced by a rule of thumb.
MAX_COUNTED_CALLS = 200


@dataclass(frozen=True)
class Counts:
    """What one run's training takes. Passes are forward-equivalents, summed over images."""

    batches: int
    passes: float
    exact_passes: float  # those of them that run in fp32 whatever the precision
    probe_passes: float
    state_bytes: int  # of the method


@dataclass
class _EmptyBatches:
    samples: int
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return 2

    def get(self, epoch: int, index: int) -> Batch:
        labels = torch.zeros(self.shape[0], dtype=torch.long, device=META)
        rows, columns = (labels.new_zeros(len(labels), side) for side in self.shape[2:])
        return Batch(torch.zeros(self.shape, device=META), labels, labels, rows, columns)


def count_run(plan: Plan, spec: Spec) -> Counts:
    """Return the counts for the whole of a run's training."""
    recipe = spec.recipe
    samples = training_size(spec.data, recipe)
    replays = plan.method(spec).replays
    epochs = recipe.train.passes(replays)
    rule_of_thumb = (replays * (3 + 2 * spec.row.steps), 0, 0)
    passes, exact_passes, state_bytes = count_batch(plan, spec) or rule_of_thumb
    probes = 1 + math.ceil((epochs - 1) / recipe.select.every)
    if recipe.select.network_competes and recipe.train.weight_averaging:
        probes *= 2
    probed = (recipe.select.size or spec.data.test_images) * probes
    return Counts(
        batches=epochs * math.ceil(samples / recipe.train.batch_size),
        passes=epochs * samples * passes,
        exact_passes=epochs * samples * exact_passes,
        probe_passes=validation.PASSES * probed,
        state_bytes=state_bytes,
    )


def size_in_bytes(state: object) -> int:
    """Return the size of all tensors in a nest of lists and dicts."""
    return sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, Tensor))


def count_batch(plan: Plan, spec: Spec) -> tuple[float, float, int] | None:
    """Return the passes and the exact passes for each image of a usual batch, and the size of the method's state."""
    facts = spec.data
    network = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(facts.shape), facts.classes, device=META))
    calls = itertools.count(1)

    def count_call(*_: object) -> None:
        if next(calls) > 2 * MAX_COUNTED_CALLS:
            raise ValueError(f"a batch takes over {MAX_COUNTED_CALLS} passes")

    network.register_forward_pre_hook(count_call)
    try:
        trainer = Trainer(
            network,
            plan.method(spec),
            _EmptyBatches(training_size(facts, spec.recipe), (COUNTED_IMAGES, *facts.shape)),
            NoiseSource(torch.Generator(), META),
            objective=spec.row.objective,
            train=spec.recipe.train.model_copy(update={"compile": False}),
            eps=spec.recipe.threat.eps,
            norm=spec.recipe.threat.norm,
            classes=facts.classes,
            extra_samples=spec.extra.images if spec.extra else 0,
        )
        with redirect_stdout(sys.stderr):
            trainer.position = trainer.usual_start
            trainer.advance()  # not counted, since an epoch's first batch may do more than the others
            trainer.learner.accounts = Accounts()
            trainer.advance()
        state = size_in_bytes(trainer.state()["method"])
    except Exception as error:  # a plug-in may need real values
        raise_if_device_failure(error)
        log_fallback(f"the cost of {spec.row.method} is estimated, not counted", summary(error))
        return None
    accounts = trainer.learner.accounts
    return accounts.passes / COUNTED_IMAGES, accounts.exact_passes / COUNTED_IMAGES, state
