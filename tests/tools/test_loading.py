import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn

from bench.models import zoo
from bench.tools.speed import loading


def small_network(channels, classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


@pytest.mark.skipif(sys.platform != "linux", reason="anonymous memory is read as Linux gives it")
def test_the_loader_s_benchmark_reports_each_folder_and_a_step(monkeypatch):
    monkeypatch.setattr(loading, "CIFAR_BYTES", 2_000_000)
    monkeypatch.setattr(loading, "FOLDERS", ((1, None), (2, None), (2, None)))
    monkeypatch.setattr(loading, "CPU_BATCH", 2)
    monkeypatch.setattr(zoo, "RESNETS", {"torchvision:resnet18": small_network})
    monkeypatch.setattr(loading, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    report = loading.measure_loading(1)
    assert [line["data_bytes"] for line in report["folders"]] == [2_000_000, 4_000_000, 4_000_000]
    assert 0 <= report["step"]["waiting_share"] <= 1
    assert len(loading.loading_table(report).rows) == 3
