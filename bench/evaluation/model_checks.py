"""Detecting models that mislead attacks: random ones, batch-dependent ones, and those without a gradient."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.core.device import deterministic_kernels
from bench.core.errors import BadInput, without_paths
from bench.core.failures import Unsupported, try_twice
from bench.core.precision import tf32
from bench.core.seeding import fork_all_rngs, seed_globals
from bench.models.execution import frozen_copy, graph_nodes
from bench.records.columns import column_entry
from bench.records.scores import Measurement

# A model may be random only on some calls, as when it picks one of two transformations.
REPEATS = 8
# Relative to the largest value. A smaller difference is rounding.
TOLERANCE = 1e-4
STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign")
ONLY_SQUARE = "Only Square needs none: give --attacks square, or eval.attacks=square"


@dataclass(frozen=True)
class ModelProperties:
    """Each text field gives the layer or call that causes the property, or is None if the model lacks it."""

    random: str | None = None
    unseeded: bool = False  # its randomness comes from a generator of its own
    mixes_images: str | None = None
    without_gradient: str | None = None
    zero_gradient: str | None = None

    @property
    def is_random(self) -> bool:
        return self.random is not None

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.random:
            found.append(
                f"the model is random in eval mode ({self.random}), so PGD averages its gradients, AA is "
                "AutoAttack's version for random models, and each verdict is one draw"
            )
        if self.unseeded:
            found.append("the model draws from a generator of its own, so its scores may not repeat")
        if self.mixes_images:
            found.append(
                f"an image's logits depend on the others in its batch ({self.mixes_images}), so the scores change "
                "with the batch size, and attacks overstate its robustness"
            )
        if cause := self.without_gradient or self.zero_gradient:
            found.append(f"the model gives no gradient ({cause}), so gradient attacks cannot judge it. {ONLY_SQUARE}")
        return found

    def refuse_without_gradient(self, title: str) -> None:
        """Refuse the measurement with this title if the model cannot be differentiated at all."""
        if self.without_gradient:
            raise BadInput(
                f"{title} needs a gradient, and the model gives none ({self.without_gradient}). {ONLY_SQUARE}"
            )


def needs_gradient(measurement: Measurement) -> bool:
    """Return whether this measurement refuses a model without a gradient. A user's own attack does not."""
    return column_entry(measurement.name).needs_gradient


class _Activation(NamedTuple):
    """A tensor that went into a layer or came out of one."""

    location: str
    tensor: Tensor


def inspect_model(model: nn.Module, images: Tensor) -> ModelProperties:
    """Return the properties that a model shows on a few images. It and the random generators are left as they are."""
    model = frozen_copy(model).to(images.device)
    batch = torch.cat([images, images])
    with fork_all_rngs(uses_gpu=images.is_cuda), deterministic_kernels(), tf32(False):
        with torch.no_grad():
            first = _trace(model, batch, seed=0)
            others = (_trace(model, batch, seed) for seed in range(1, REPEATS))
            random = next(filter(None, (_first_difference(first, other, len(batch)) for other in others)), None)
            unseeded = bool(random) and any(
                _first_difference(first, _trace(model, batch, seed=0), len(batch)) for _ in range(REPEATS)
            )
            # The batch keeps its size, so the kernels stay the same.
            in_other_batch = _trace(model, torch.cat([images, (1 - images) / 2]), seed=0)
            mixes = None if unseeded else _first_difference(first, in_other_batch, len(images))
        return ModelProperties(random, unseeded, mixes, *_missing_gradient(model, batch))


def _trace(model: nn.Module, images: Tensor, seed: int) -> list[_Activation]:
    """Run the model, and return each batch that passes between its layers, in order. The logits come last."""
    seen: list[_Activation] = []

    def record(location: str, values: Any) -> None:
        first = values[0] if isinstance(values, tuple | list) and values else values
        if isinstance(first, Tensor) and first.shape[:1] == images.shape[:1] and first.is_floating_point():
            seen.append(_Activation(location, first[:, None].flatten(1)[:, :: 1 + first[0].numel() // 4096].clone()))

    seed_globals(seed)
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                called = f"{name}, a {type(layer).__name__}"
                before = partial(record, f"in the code that runs before {called}")
                after = partial(record, f"in {called}")
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs, hook=before: hook(inputs)))
                hooks.enter_context(layer.register_forward_hook(lambda _, __, output, hook=after: hook(output)))
        logits = model(images.clone())
    return [*seen, _Activation("in its forward method", logits)]


def _first_difference(first: list[_Activation], second: list[_Activation], images: int) -> str | None:
    """Return where two traces first differ for their first `images`, or None if they end in the same logits."""

    def differ(one: _Activation, other: _Activation) -> bool:
        if one.location != other.location or one.tensor.shape != other.tensor.shape:
            return True
        left, right = one.tensor[:images].nan_to_num(), other.tensor[:images].nan_to_num()
        return bool((left - right).abs().max() > TOLERANCE * left.abs().max())

    if not differ(first[-1], second[-1]):
        return None
    locations = (one.location for one, other in zip(first, second, strict=False) if differ(one, other))
    return next(locations, first[-1].location)


def _missing_gradient(model: nn.Module, images: Tensor) -> tuple[str | None, str | None]:
    """Return why the logits cannot be differentiated, or else why their gradient is zero, if either is so."""
    try:
        return try_twice(partial(_differentiate, model, images))
    except Unsupported as cause:  # as from a call of .numpy(); the model has just run without gradients
        return without_paths(str(cause)), None


@torch.enable_grad()
def _differentiate(model: nn.Module, images: Tensor) -> tuple[str | None, str | None]:
    """Return the same as `_missing_gradient`, but let the model's errors through."""
    images = images.clone().requires_grad_()
    seen = _trace(model, images, seed=0)
    logits = seen[-1].tensor
    if not logits.requires_grad:
        location = next(each.location for each in seen if not each.tensor.requires_grad)
        return f"it is not differentiable {location}", None
    # Of the logits, since a loss can saturate in any model.
    (gradient,) = torch.autograd.grad((logits.amax(1) - logits.amin(1)).sum(), images, materialize_grads=True)
    if gradient.any():
        return None, None
    used = {node.name().lower().partition("backward")[0] for node in graph_nodes(logits)}
    steps = [name for name in STEP_FUNCTIONS if name in used]
    return None, f"it calls {steps[0]}, whose derivative is zero" if steps else "it is zero for every image"
