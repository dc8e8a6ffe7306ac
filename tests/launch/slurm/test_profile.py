"""A profile says to sbatch what the user wrote, or is refused."""

import pytest

from bench.core.errors import BadInput
from bench.launch.slurm.job_script import flags
from bench.launch.slurm.profile import Profile, load_profile
from tests.support import ROOT, TINY_FLAGS, write

USUAL = {"--nodes=1", "--ntasks=1", "--requeue", "--mem=16G", "--cpus-per-task=4", "--time=240", "--gres=gpu:1"}


@pytest.fixture
def load(tmp_path):
    return lambda text: load_profile(write(tmp_path / "cluster.toml", text))


def test_the_minimal_profile_gives_the_defaults():
    assert set(flags(load_profile(ROOT / "slurm" / "minimal.toml").options())) == USUAL | {"--partition=gpu"}


# The minutes are those that sbatch 22.05 makes of each text.
@pytest.mark.parametrize(
    ("time", "minutes"),
    [
        ("90", 90),
        ("30:00", 30),
        ("1:5", 2),
        ("90:90", 92),
        ("0:0:1", 1),
        ("100:00:00", 6000),
        ("1-2", 1560),
        ("1-12:00", 2160),
        ("1-2:3:4", 1564),
        ("0", 0),
        ("UNLIMITED", 0),
        ("infinite", 0),
    ],
)
def test_every_form_of_time(time, minutes):
    assert Profile(time=time).options()["time"] == minutes


@pytest.mark.parametrize("time", ["unlimited", "none"])
def test_a_job_without_a_stated_limit_is_still_warned(time):
    assert Profile(time=time).warning == 120
    assert Profile(time=time).options(for_tables=True)["time"] == 15


@pytest.mark.parametrize(
    ("text", "added", "removed"),
    [
        ('mem = "none"', "", "--mem=16G"),
        ("mem = 0", "--mem=0", "--mem=16G"),
        ('mem_per_cpu = "4gb"', "--mem-per-cpu=4G", "--mem=16G"),
        ('mem_per_cpu = "none"\ngpus_per_node = "none"\npartition = ""', "", ""),
        ('gres = "none"', "", "--gres=gpu:1"),
        ('gres = ""', "", "--gres=gpu:1"),
        ('gpus_per_node = "a100:1"', "--gpus-per-node=a100:1", "--gres=gpu:1"),
        ('gpus_per_node = 0\ndevice = "cpu"', "", "--gres=gpu:1"),
        ('gres = "tmp:9000"\ngpus_per_node = 1', "--gres=tmp:9000 --gpus-per-node=1", "--gres=gpu:1"),
        ('time = "none"\ncpus_per_task = "none"', "", "--time=240 --cpus-per-task=4"),
        ("time = 02:00:00", "--time=120", "--time=240"),
        ("extra.gpus-per-task = 1", "--gpus-per-task=1", "--gres=gpu:1"),
        ("extra.gpus = 1", "--gpus=1", "--gres=gpu:1"),
        ("extra.cpus-per-gpu = 1", "--cpus-per-gpu=1", "--cpus-per-task=4"),
        ('extra.mem-per-gpu = "8G"', "--mem-per-gpu=8G", "--mem=16G"),
        ("extra.nice = 1\nextra.wait-all-nodes = 0", "--nice=1 --wait-all-nodes=0", ""),
        ("extra.exclusive = false\nextra.gpus = false\nextra.hold = 0\nextra.nodes = 1", "", ""),
        ("extra.ntasks = false\nextra.ntasks-per-node = 4", "--ntasks-per-node=4", "--ntasks=1"),
        ('extra.nodes = "1-2"', "--nodes=1-2", "--nodes=1"),
        ("extra.exclusive = 1\nextra.x11 = true", "--exclusive --x11", ""),
        ('extra.exclusive = "user"\nextra.mail-type = "none"', "--exclusive=user --mail-type=none", ""),
        ("extra.begin = 2030-01-02T03:04:05", "--begin=2030-01-02T03:04:05", ""),
    ],
)
def test_what_sbatch_is_told(load, text, added, removed):
    assert set(flags(load(text).options())) == USUAL - set(removed.split()) | set(added.split())


def test_the_tables_job_asks_for_a_gpu_only_if_it_must(load):
    extra = '[extra]\ngpus = 1\ncpus-per-gpu = 2\nmem-per-gpu = "8G"\ntime-min = 60'
    always = {"--nodes=1", "--ntasks=1", "--requeue", "--time=15"}
    assert set(flags(load(extra).options(for_tables=True))) == always | {"--cpus-per-task=1", "--mem=8G"}
    with_gpu = load(f"tables_need_gpu = true\n{extra}").options(for_tables=True)
    assert set(flags(with_gpu)) == always | {"--gpus=1", "--cpus-per-gpu=2", "--mem-per-gpu=8G"}
    assert "gpus-per-node" not in Profile(gpus_per_node=1).options(for_tables=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('partiton = "gpu"', "did you mean 'partition'"),
        ('mem = "8G"\nmem_per_cpu = "2G"', "either mem or mem_per_cpu"),
        ('mem = "8G"\nextra.mem-per-gpu = "2G"', "either mem or extra.mem-per-gpu"),
        ("cpus_per_task = 2\nextra.cpus-per-gpu = 2", "either cpus_per_task or extra.cpus-per-gpu"),
        ('gres = "gpu:1"\ngpus_per_node = 1', "either gres or gpus_per_node"),
        ("mem = 16", "with its unit"),
        ('time = "4h"', "not a time limit"),
        ('account = "a\\nrm x"', "one line"),
        ("gpus_per_node = 0", 'device = "cpu"'),
        ("parallelism = true", "give a number"),
        ("extra = 1", "it is a section"),
        ('extra.array = "0-3"', "set by fatbench"),
        ("extra.requeue = false", "set by fatbench"),
        ('extra.out = "log"', "--output is set by fatbench"),
        ('extra.partition = "gpu"', "set partition above"),
        ("extra.cpus-per-t = 2", "set cpus_per_task above"),
        ("extra.mem = false", "set mem above"),
        ('extra.wrap = "true"', "would not run the job"),
        ("extra.reservation = true", "needs a value"),
        ('extra.mail_type = "END"', "long name"),
        ('extra.mail-type = ["END", "FAIL"]', "mail-type: give a whole number, or text"),
        ("extra.nice = 2_147_483_648", "2147483647"),
        ('extra.nodes = "1-2147483648"', "2147483647"),
        pytest.param(f'time = "{"9" * 5000}"', "3650 days", id="endless time"),
        ('time = "3650-1"', "3650 days"),
        ('mem = "1025T"', "1024T"),
        ("gpus_per_node = 1025", "1024 GPUs"),
        ('gres = "gpu:a100:1025"', "1024 GPUs"),
        ("extra.gpus = -1", "1024 GPUs"),
        ("cpus_per_task = 65534", "65533"),
        ("scoring_tasks = 1001", "1000"),
        ("max_queued = 2_147_483_648", "2147483647"),
        ("parallelism = 2_147_483_648", "2147483647"),
        ("warning_seconds = 2_147_483_648", "2147483647"),
    ],
)
def test_a_bad_profile(load, text, message):
    with pytest.raises(BadInput, match=f"cluster.toml.*{message}"):
        load(text)


@pytest.mark.parametrize("line", ["parsable = true", "pars = true", "quiet = true", "test-only = true"])
def test_options_that_hide_the_job_s_id_suit_only_an_emitted_script(cli, tmp_path, line):
    launch = "run", "--grid", "no-at", *TINY_FLAGS, "--cluster", write(tmp_path / "cluster.toml", f"extra.{line}")
    refused = cli(*launch, "--launcher", "slurm", "--dry-run")
    assert refused.status == 2
    assert "use --emit-sbatch" in refused.err
    assert cli(*launch, "--emit-sbatch", "jobs").status == 0
    assert f"#SBATCH --{line.split()[0]}" in (tmp_path / "jobs" / "array.sbatch").read_text()


def test_an_emitted_script_keeps_a_backslash_and_starts_one_process(cli, tmp_path):
    profile = write(tmp_path / "cluster.toml", "account = 'lab\\me'\nextra.ntasks = 4")
    cli("run", "--grid", "no-at", *TINY_FLAGS, "--cluster", profile, "--emit-sbatch", "jobs")
    script = (tmp_path / "jobs" / "array.sbatch").read_text()
    assert r"#SBATCH --account='lab\\me'" in script
    assert "#SBATCH --ntasks=4" in script
    assert "srun --unbuffered --nodes=1 --ntasks=1 " in script


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("scoring_tasks = 4\nmax_queued = 3", "no room for 4 scoring_tasks"),
        ('extra.clusters = "b"', "sends jobs to another cluster"),
        ('extra.kill-on-invalid-dep = "no"', "does not hold for scoring jobs"),
    ],
)
def test_what_cannot_be_done_as_written_is_mentioned(cli, tmp_path, text, warning):
    profile = write(tmp_path / "cluster.toml", text)
    shown = cli("run", "--grid", "no-at", *TINY_FLAGS, "--cluster", profile, "--launcher", "slurm", "--dry-run")
    assert shown.status == 0
    assert warning in shown.err
