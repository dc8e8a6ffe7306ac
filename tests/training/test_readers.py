"""How many threads read streamed batches."""

import threading

import pytest
import torch

from bench.core.config import Train
from bench.core.worker_context import WorkerContext
from bench.data.mapped import MappedImages
from bench.launch import local
from bench.launch.prepare import context_of, prepare
from bench.training import loader
from bench.training.build import build_trainer
from bench.training.loader import StreamedBatches
from tests.support import CPU, tiny_plan
from tests.training.test_batches import own_and_extra


@pytest.mark.parametrize("resizes", [False, True])
def test_the_number_of_readers_changes_no_bit(resizes):
    own, extra = own_and_extra(MappedImages)

    def three_epochs(cores):
        batches = StreamedBatches(own, Train(batch_size=8, cutout=3), 1, CPU, extra, 2, resizes=resizes, cores=cores)
        return [batches.get(epoch, index) for epoch in range(3) for index in range(len(batches))]

    for cores in (2, 5, 64):
        torch.testing.assert_close(three_epochs(cores), three_epochs(1), atol=0, rtol=0)


@pytest.mark.parametrize(("cores", "room", "readers"), [(1, 99, 1), (6, 99, 6), (64, 99, 16), (6, 4, 3), (6, 0, 1)])
def test_a_run_reads_on_all_its_cores_as_far_as_its_batches_fit(tmp_path, monkeypatch, cores, room, readers):
    monkeypatch.setattr(loader.dataset, "MAX_BYTES", 0)
    monkeypatch.setattr(loader, "MAX_BYTES_AHEAD", room * 4 * 8 * 8 * 4)  # batches of four digits
    all_at_work = threading.Barrier(readers)
    threads = set()
    read = StreamedBatches._read

    def read_together(*arguments):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            all_at_work.wait(60)
        return read(*arguments)

    plan = tiny_plan(tmp_path, "fgsm", "train.batch_size=4")
    (spec,) = plan.specs
    worker = WorkerContext(CPU, 1, cores=cores)
    monkeypatch.setattr(StreamedBatches, "_read", read_together)
    trainer = build_trainer(spec, plan.network, lambda: plan.method(spec), plan.source.load(), worker, "fp32")
    for index in range(40):
        trainer.batches.get(0, index)
    assert len(threads) == readers


def test_local_workers_share_the_cores_whatever_their_threads(tmp_path, monkeypatch):
    plan = tiny_plan(tmp_path, "fgsm,n-fgsm,fgsm-rs", "train.threads=1")
    tasks = prepare(plan, redo=False)
    context = context_of(plan, 60)
    cores = []
    monkeypatch.setattr(local, "usable_cores", lambda: 12)
    monkeypatch.setattr(local.ChildProcess, "call", lambda *arguments: cores.append(arguments[-1].cores))
    local.run_locally([plan], tasks, {plan.experiment_dir: context}, 3)
    assert cores == [4, 4, 4]
