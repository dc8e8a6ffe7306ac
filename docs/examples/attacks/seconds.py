"""Time stock AutoAttack, aa-audited and margin on ResNet-2B and 2,000 images. Usage: python seconds.py DATA"""

import runpy
import sys
from pathlib import Path
from time import perf_counter

import torch
from pyautoattack import AutoAttack
from torchvision.transforms import Normalize

from bench import api

EPS = 2 / 255
IMAGES = 2000

data = Path(sys.argv[1])
network = runpy.run_path(str(Path(__file__).parent.parent / "crown_resnets.py"))["resnet2b"](10)
network.load_state_dict(torch.load(data / "checkpoints" / "cifar10_resnet2b.pth", map_location="cpu")["state_dict"])
model = torch.nn.Sequential(Normalize([0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616]), network).eval()

for attack in ("margin", "aa-audited"):
    start = perf_counter()
    scores = api.evaluate(model, dataset="cifar10", data=data, eps=EPS, size=IMAGES, attacks=[attack])
    key = attack.replace("-", "_")
    print(f"{attack}: {scores[key]:.2f}% in {perf_counter() - start:.1f} s and {scores['passes'][key]:,} passes")

test = api.dataset("cifar10", data=data, size=IMAGES)
start = perf_counter()
stock = AutoAttack(model, norm="Linf", eps=EPS, seed=0, version="standard", device="cpu")
_, predictions = stock.run_standard_evaluation(test.images, test.labels, batch_size=500)
print(f"stock: {100 * (predictions == test.labels).float().mean():.2f}% in {perf_counter() - start:.1f} s")
