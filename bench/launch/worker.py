"""A local worker process. It reads orders from stdin, a JSON line each, and dies as soon as its parent does."""

import json
import os
import signal
import sys
import threading
from queue import SimpleQueue
from typing import TextIO

from pydantic import BaseModel

from bench.launch.tasks import Context, Task

STOP = "stop\n"
RESTART = "restart\n"


class Order(BaseModel):
    task: Task
    context: Context
    device: str
    threads: int
    sharing: int
    cores: int


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    # Private copies, so that a plug-in's print() or input() cannot disturb the conversation.
    inbox = os.fdopen(os.dup(0), encoding="utf-8")
    replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    orders: SimpleQueue[Order] = SimpleQueue()
    stop = threading.Event()
    threading.Thread(target=_listen, args=(inbox, orders, stop), daemon=True).start()

    import torch  # only now, since it takes seconds

    from bench.core.worker_context import Restart, Stopped, WorkerContext
    from bench.launch.job import run_task

    while True:
        order = orders.get()
        place = WorkerContext(torch.device(order.device), order.threads, order.sharing, stop.is_set, cores=order.cores)
        with order.task.folder.log_file.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            cause = run_task(order.task, order.context, place, place.check_stop)
        except Stopped:
            os._exit(0)
        except Restart:
            print(RESTART, end="", file=replies, flush=True)
            os._exit(0)
        sys.stdout.flush()
        print(json.dumps(cause), file=replies, flush=True)


def _listen(inbox: TextIO, orders: "SimpleQueue[Order]", stop: threading.Event) -> None:
    try:
        for line in inbox:
            if line == STOP:
                stop.set()
            else:
                orders.put(Order.model_validate_json(line))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
