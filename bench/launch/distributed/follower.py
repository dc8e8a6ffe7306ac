"""A further process of a run that is split. Its arguments are a meeting's folder, its rank and the index of its GPU."""

import os
import signal
import sys
import threading
import traceback
from functools import partial
from pathlib import Path

from bench.core.errors import summary
from bench.launch.distributed.rendezvous import Invitation, Rendezvous

# SLURM and Ctrl-C send these to every process. Only the leader answers, and it needs the others until it has saved.
LEADER_S_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR2")


def main() -> None:
    for number in signal.Signals:
        if number.name in LEADER_S_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
    meeting = Rendezvous(Path(sys.argv[1]))
    rank = int(sys.argv[2])
    # A private copy, so that a plug-in's input() cannot take it. What a plug-in prints, the leader prints too.
    threading.Thread(target=_die_with_usher, args=(os.dup(0), meeting, rank), daemon=True).start()
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    try:
        _take_part(meeting, rank, gpu=int(sys.argv[3]))
    except (Exception, SystemExit) as error:
        if not meeting.is_over:
            traceback.print_exception(error)
        meeting.fail(rank, f"failed: {summary(error)}")
        os._exit(1)
    os._exit(0)


def _die_with_usher(pipe: int, meeting: Rendezvous, rank: int) -> None:
    os.read(pipe, 1)
    meeting.fail(rank, "died, since the task that had started it was killed")
    os._exit(1)


def _take_part(meeting: Rendezvous, rank: int, gpu: int) -> None:
    import torch  # only now, since it takes seconds

    from bench.core.device import open_device
    from bench.core.distributed import is_lost_connection, process_group
    from bench.core.worker_context import WorkerContext
    from bench.launch.job import load_inputs, method_of
    from bench.models.weights import new_model
    from bench.training.build import build_trainer
    from bench.training.method_settings import build_method
    from bench.training.ranks import follow

    invitation = Invitation.model_validate_json(meeting.invitation_file.read_bytes())
    context = invitation.context
    run = invitation.task.folder
    # A site may bind each task to its own GPU, whatever the job asks for.
    index = gpu % max(1, torch.cuda.device_count())
    device = open_device(f"cuda:{index}" if invitation.device == "cuda" else "cpu")
    dataset = load_inputs(invitation.task, "train", context)
    entry, _ = method_of(invitation.task, context)
    meeting.ready_file(rank).touch()
    size = run.spec.recipe.train.processes
    try:
        with process_group(meeting.store_file, rank, size, device, one_machine=invitation.one_machine) as team:
            place = WorkerContext(device, 1, execution=context.execution, team=team, cores=invitation.cores)
            method = partial(build_method, entry, run.spec.row)
            follow(partial(build_trainer, run.spec, partial(new_model, run), method, dataset, place), entry, place)
    except RuntimeError as error:
        if not is_lost_connection(error):  # or else the cause lies with another process
            raise
    meeting.ready_file(rank).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
