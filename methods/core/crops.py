"""Applying a batch's random crops and flips to the state that a method keeps for each training image."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Crops:
    """Where a batch's images were cut from their frames. A frame is a training image, padded and not flipped.

    A store holds one frame for each training image. It is shaped (`Setup.samples`, *`Setup.frame_shape`).
    """

    _indices: Tensor
    _rows: Tensor  # of the frame, for each row of each image
    _columns: Tensor  # they run backwards for a flipped image
    _padding: int

    def read(self, store: Tensor) -> Tensor:
        """Return the batch's frames in `store`, each cropped and flipped as its image was, shaped as the batch."""
        return self._channels_last(store)[self._places].permute(0, 3, 1, 2).contiguous()

    def write(self, store: Tensor, values: Tensor) -> None:
        """Put `values`, shaped as the batch, where `read` takes them from. The rest of each frame stays as it is."""
        self._channels_last(store)[self._places] = values.detach().permute(0, 2, 3, 1)

    @property
    def _places(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._indices[:, None, None], self._rows[:, :, None], self._columns[:, None, :]

    def _channels_last(self, store: Tensor) -> Tensor:
        frame = tuple(places.shape[1] + 2 * self._padding for places in (self._rows, self._columns))
        if store.shape[2:] != frame:
            raise ValueError(
                f"a store shaped {tuple(store.shape)} cannot follow the crop: "
                "make it with setup.zeros(setup.samples, *setup.frame_shape)"
            )
        return store.permute(0, 2, 3, 1)
