"""The keys of a protocol that say what a run starts from: its data and its model. The rules of `settings` hold."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from bench.core.limits import MAX_IMAGES
from bench.core.parsing import Listed, Settings

OWN_PREFIX = "./"  # of the name under which a record holds a file of the user's
PRETRAINED = "pretrained"
NOT_DOWNLOADED = "not downloaded"  # in place of a hash, in a plan that is made again after the download

Share = Annotated[float, Field(ge=0, lt=1)]
Images = Annotated[int, Field(ge=1, le=MAX_IMAGES)]
FileName = Annotated[str, Field(min_length=1)]


class Data(Settings):
    name: str = "cifar10"
    train_size: Images | None = None
    resize: Annotated[int, Field(ge=8, le=1024)] | None = None
    extra: FileName | None = None
    extra_share: Share = 0.0

    @model_validator(mode="after")
    def _extra_with_share(self) -> Self:
        if bool(self.extra) != bool(self.extra_share):
            raise ValueError("give both extra and extra_share, or neither")
        return self

    def extra_in(self, batch_size: int) -> int:
        """Return how many images of a full batch are extra ones."""
        return round(self.extra_share * batch_size)


class Model(Settings):
    name: str = "resnet18"
    dropout: Share = 0.0
    mean: Listed[float] = ()
    std: Listed[PositiveFloat] = ()
    weights: FileName | None = None

    @model_validator(mode="after")
    def _mean_with_std(self) -> Self:
        if bool(self.mean) != bool(self.std):
            raise ValueError("give both mean and std, or neither")
        return self


def recorded_name(file: str | None) -> str | None:
    """Return what a record holds of `data.extra` or `model.weights`, which is never a path."""
    return file if file in (None, PRETRAINED) else OWN_PREFIX + Path(file or "").name
