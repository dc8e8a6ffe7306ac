import pytest

from bench.core.errors import BadInput
from bench.launch.memory_check import check_memory
from bench.launch.slurm.profile import Profile
from bench.planning.planner import make_plan


def test_a_launch_checks_for_room(cli, tmp_path):
    (tmp_path / "small.toml").write_text('mem = "8G"')
    flags = "--protocol", "tiny-imagenet", "--cluster", "small.toml", "--emit-sbatch", "jobs", "--dry-run"
    assert "fgsm-pgi (9.1 GiB)" in cli("run", "--grid", "fgsm-pgi", *flags).err


def test_state_that_will_not_fit_is_refused_with_its_size():
    plan = make_plan("tiny-imagenet", "n-fgsm,fgsm-pgi,atas", assignments=["model.name=tiny-cnn"])
    check_memory([plan], Profile(mem="10G"))
    # Two tensors of 100,000 x 3 x 64 x 64 floats, and one of 100,000 x 3 x 72 x 72.
    with pytest.raises(BadInput, match=r"8\.0 GiB of a job's memory: fgsm-pgi \(9\.1 GiB\)\. "):
        check_memory([plan], Profile(mem="8G"))
    with pytest.raises(BadInput, match=r"atas \(5\.7 GiB\)"):
        check_memory([plan], Profile(mem_per_cpu="1G"))
