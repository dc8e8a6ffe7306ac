"""Per-image diagnostics that can be leaderboard columns. Both use plain cross-entropy, in eval mode."""

from torch import Tensor

from bench.evaluation.eigenvalue import dominant_eigenvalues
from bench.evaluation.sparsity import adversarial_sparsity
from bench.evaluation.target import Target


def diagnose(
    name: str, target: Target, images: Tensor, labels: Tensor, eps: float, seed: int
) -> tuple[Tensor, list[float | None]]:
    """Return which images count as robust, and each image's value, or None where it has none."""
    if name == "eigenvalue":
        robust = target.judge(images) == labels
        values = dominant_eigenvalues(target, images, labels)
    else:
        robust, values = adversarial_sparsity(target, images, labels, eps, seed)
    finite = values.isfinite().tolist()
    return robust, [value if defined else None for value, defined in zip(values.tolist(), finite, strict=True)]
