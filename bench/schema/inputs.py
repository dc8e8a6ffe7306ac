"""The keys of a protocol that say what a run starts from: its data and its model. The rules of `settings` hold."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from bench.common.limits import MAX_IMAGES
from bench.common.validation import Listed, Settings

Share = Annotated[float, Field(ge=0, lt=1)]
Images = Annotated[int, Field(ge=1, le=MAX_IMAGES)]


class Data(Settings):
    name: str = "cifar10"
    train_size: Images | None = None


class Model(Settings):
    name: str = "resnet18"
    dropout: Share = 0.0
    mean: Listed[float] = ()
    std: Listed[PositiveFloat] = ()

    @model_validator(mode="after")
    def _mean_with_std(self) -> Self:
        if bool(self.mean) != bool(self.std):
            raise ValueError("give both mean and std, or neither")
        return self
