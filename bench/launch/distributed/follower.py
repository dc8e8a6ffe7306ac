"""A follower: a process of a split run other than rank 0. Its arguments are a rendezvous folder, a rank and a GPU."""

import os
import signal
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

from bench.core.errors import error_summary
from bench.launch.distributed.rendezvous import FollowerConfig, Rendezvous

# SLURM and Ctrl-C send these to every process. Only rank 0 acts on them, and it needs the others until it has saved.
IGNORED_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR2")


def main() -> None:
    for number in signal.Signals:
        if number.name in IGNORED_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    rendezvous = Rendezvous(Path(sys.argv[1]))
    rank = int(sys.argv[2])
    # A private copy, so that a plug-in's input() cannot take it. What a plug-in prints, rank 0 prints too.
    threading.Thread(target=_exit_with_parent, args=(os.dup(0), rendezvous, rank), daemon=True).start()
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    try:
        _train(rendezvous, rank, gpu=int(sys.argv[3]))
    except (Exception, SystemExit) as error:
        if not rendezvous.is_over:
            traceback.print_exception(error)
        rendezvous.fail(rank, f"failed: {error_summary(error)}")
        os._exit(1)
    os._exit(0)


def _exit_with_parent(pipe: int, rendezvous: Rendezvous, rank: int) -> None:
    os.read(pipe, 1)
    rendezvous.fail(rank, "died, since the task that had started it was killed")
    os._exit(1)


def _train(rendezvous: Rendezvous, rank: int, gpu: int) -> None:
    import torch  # only now, since it takes seconds

    from bench.core.device import open_device
    from bench.core.distributed import is_lost_connection, process_group
    from bench.core.worker_context import WorkerContext
    from bench.launch.job import load_inputs, method_of
    from bench.models.weights import new_model
    from bench.training.build import build_trainer
    from bench.training.method_settings import build_method
    from bench.training.ranks import follow

    config = FollowerConfig.model_validate_json(rendezvous.config_file.read_bytes())
    context = config.context
    run = config.task.folder
    # A site may bind each task to its own GPU, whatever the job asks for.
    index = gpu % max(1, torch.cuda.device_count())
    device = open_device(f"cuda:{index}" if config.device == "cuda" else "cpu")
    dataset = load_inputs(config.task, "train", context)
    entry, _ = method_of(config.task, context)
    rendezvous.ready_file(rank).touch()
    size = run.spec.recipe.train.processes
    try:
        with process_group(rendezvous.store_file, rank, size, device, one_machine=config.one_machine) as group:
            worker = WorkerContext(device, 1, execution=context.execution, process_group=group, cores=config.cores)
            method = partial(build_method, entry, run.spec.row)
            follow(partial(build_trainer, run.spec, partial(new_model, run), method, dataset, worker), entry, worker)
    except RuntimeError as error:
        if not is_lost_connection(error):  # a lost connection is another process's failure
            raise
    rendezvous.ready_file(rank).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
