"""The warning that streamed data exceeds a job's memory."""

import re

import pytest

from bench.launch.memory_check import check_memory, warn_of_streamed_data
from bench.launch.slurm.profile import Profile
from bench.planning.planner import make_plan


def plan_of(*settings):
    """Tiny ImageNet's 100,000 images, which need not be there."""
    return make_plan("tiny-imagenet", "fgsm", assignments=["model.name=tiny-cnn", "train.crop_padding=0", *settings])


def advice(capsys):
    return re.findall(r"set (\w+) = \"(\w+)\"", capsys.readouterr().err)


# 100,000 photographs of 256 x 341 pixels are 24.4 GiB, and a process takes 4 more.
@pytest.mark.parametrize(
    ("profile", "processes", "expected"),
    [
        ({}, 1, ("mem", "29G")),
        ({"mem_per_cpu": "4G"}, 1, ("mem_per_cpu", "8G")),
        ({"mem": "8G"}, 4, ("mem", "11G")),
        ({"extra": {"nodes": 2}}, 2, ("mem", "29G")),
    ],
)
def test_the_warning_names_a_value_that_ends_it(capsys, profile, processes, expected):
    specs = plan_of("data.resize=224", f"train.processes={processes}").specs
    warn_of_streamed_data(specs, Profile(**profile))
    assert advice(capsys) == [expected]
    warn_of_streamed_data(specs, Profile(**profile | dict([expected])))
    assert not advice(capsys)


def test_a_launch_warns_only_of_streamed_data_under_a_known_limit(capsys):
    check_memory([plan_of("data.resize=224")], Profile())
    assert advice(capsys) == [("mem", "29G")]
    check_memory([plan_of("data.resize=224")], Profile(mem="0"))
    check_memory([plan_of("data.resize=224", "data.train_size=1000")], Profile())
    check_memory([plan_of()], Profile(mem="4G"))
    assert not advice(capsys)
