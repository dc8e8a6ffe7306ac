"""Write a data set of 100 classes: two MNIST digits side by side. Usage: python two_digits.py DATA OUT.npz"""

import sys
from pathlib import Path

import numpy as np
from torchvision.datasets import MNIST

data, out = map(Path, sys.argv[1:])
arrays = {}
for split in ("train", "test"):
    mnist = MNIST(data, train=split == "train")
    images = mnist.data.numpy()
    labels = mnist.targets.numpy()
    arrays[f"x_{split}"] = np.concatenate([images[::2], images[1::2]], axis=2)
    arrays[f"y_{split}"] = 10 * labels[::2] + labels[1::2]
out.parent.mkdir(parents=True, exist_ok=True)
np.savez(out, **arrays)
