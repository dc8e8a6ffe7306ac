"""The training stage of one run: timing, validation, checkpoint selection and resuming, around the trainer."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from bench.core.cli import print_stderr
from bench.core.device import device_name, synchronize
from bench.core.errors import BadInput
from bench.core.files import atomic_write, remove_leftovers, write_text
from bench.core.migrate import upgrade_resume_state
from bench.core.precision import emulation_warning, resolve_precision
from bench.core.worker_context import Restart, Stopped, WorkerContext
from bench.data.dataset import Dataset
from bench.evaluation.validation import validate_model
from bench.models.weights import Weights, copy_weights, new_model, save_weights
from bench.records.history import Validation, validations_since_overfitting
from bench.records.locks import Lock
from bench.records.progress import Progress
from bench.records.run_folder import RunFolder
from bench.records.specs import Slice, Training
from bench.records.versions import HARNESS, versions
from bench.training.build import build_trainer, performance_options, training_kernels, warm_up
from bench.training.method_settings import build_method
from bench.training.metrics import log_epoch, open_logs
from bench.training.outside_load import LoadMeter
from bench.training.randomness import generator_states, restore_generators
from bench.training.ranks import RankZero
from bench.training.train_state import Candidate, TrainState, saved_state
from bench.training.trainer import CaptureFailed, Diverged
from methods.core.registry import Entry

# How often the loop synchronises with the device, to read the losses and to report progress.
TICK_SECONDS = 2.0
# A large state on a slow disk is saved less often than asked, so that saving takes at most this share of the time.
MAX_SAVING_SHARE = 0.05


class TrainingStage:
    """Trains one run, resuming from its saved state if there is one. `save_every` is in seconds."""

    def __init__(
        self,
        run: RunFolder,
        entry: Entry,
        code: str,
        dataset: Dataset,
        worker: WorkerContext,
        lock: Lock,
        save_every: float,
    ) -> None:
        self.run = run
        self.entry = entry
        self.worker = worker
        self.lock = lock
        self.save_every = save_every
        self.recipe = run.spec.recipe
        assert self.recipe.train.processes == (worker.process_group.size if worker.process_group else 1)
        self.validation_images = dataset.split(self.recipe.select.split, self.recipe)[: self.recipe.select.size]
        remove_leftovers(run.resume_file)
        saved = saved_state(run)
        self.state = self._load_state(saved, code)
        torch.set_num_threads(self.state.threads)

        method = partial(build_method, entry, run.spec.row)
        self.trainer = build_trainer(run.spec, partial(new_model, run), method, dataset, worker, self.state.precision)
        self.ranks = RankZero(self.trainer, worker.process_group)
        self.best: Weights = {}
        if saved:
            self.trainer.restore(saved["trainer"])
            restore_generators(saved["generators"], self.trainer.noise)
            self.best = saved["best"]
        self.passes = self.trainer.epochs  # over the data, up to the end or the pause
        self.lost_seconds = 0.0
        if (before := run.progress()) and before.stage == "train":
            self.lost_seconds = before.lost_seconds + max(0, before.train_seconds - self.state.train_seconds)
        self.next_save = perf_counter() + save_every

    def train(self, stop_after: int | None = None) -> None:
        """Train to the end, or save and pause after the epoch `stop_after`.

        This saves and raises Stopped when asked to stop. It raises Restart if a CUDA graph cannot be captured.
        """
        replays = self.trainer.method.replays
        if stop_after:
            self.passes = stop_after // replays
        self._write_progress()
        history = self.state.history
        epochs = self._epoch_after(self.trainer.epochs)
        try:
            with open_logs(self.run, history) as writer, training_kernels(self.worker.execution):
                self._warm_up()
                while len(history) < self.passes and not self._should_stop_early():
                    self._train_epoch()
                    self._end_epoch()
                    log_epoch(self.run, history, epochs, writer)
        except Stopped:
            self._save()
            self.ranks.release()
            raise
        except CaptureFailed as error:
            print_stderr(
                f"warning: a CUDA graph could not be captured ({error}). The run goes on without, in a new process."
            )
            write_text(self.run.no_graphs_file, f"{error}\n")
            raise Restart from error
        if len(history) == self.trainer.epochs or self._should_stop_early():
            self._finish()
        else:
            self._save()
            self._write_progress(paused_after=history[-1].epoch)
        self.ranks.release()

    def _position_after(self, passes: int) -> int:
        """Return the batches that are done after this many passes over the data, of which the last may be partial."""
        return min(passes * len(self.trainer.batches), self.trainer.length)

    def _epoch_after(self, passes: int) -> int:
        """Return how many epochs' worth of updates that is."""
        return round(self._position_after(passes) * self.trainer.method.replays / len(self.trainer.batches))

    def _should_stop_early(self) -> bool:
        """Return whether `select.stop_collapsed` or `select.stop_hopeless` ends a run that trains on an attack."""
        select = self.recipe.select
        history = self.state.history
        if not (history and self.run.spec.row.steps):
            return False
        if select.stop_collapsed and len(validations_since_overfitting(history)) >= select.stop_collapsed:
            return True
        latest = history[-1]
        if not select.stop_hopeless or latest.robust is None:
            return False
        labels = self.validation_images.labels
        chance = 100 * int(labels.bincount().max()) / len(labels)  # always answering the commonest class
        return latest.epoch >= select.stop_hopeless * self.recipe.train.epochs and latest.robust <= chance

    def _load_state(self, saved: dict[str, Any] | None, code: str) -> TrainState:
        device = self.worker.device
        if saved:
            upgrade_resume_state(saved)
            state = TrainState(**saved["ledger"])
        else:
            precision = resolve_precision(self.recipe.train.precision, device)
            state = TrainState(code=code, precision=precision, threads=self.recipe.train.threads or self.worker.threads)
        if state.code != code:
            raise BadInput("the method's code has changed since this run began: launch it again to start it afresh")
        if state.precision == "bf16" and (warning := emulation_warning("this run", device)):
            print_stderr(warning)
        return state

    def _warm_up(self) -> None:
        start = perf_counter()
        self.ranks.broadcast_state(self.state.precision)
        graphs = self.worker.execution.graphs and not self.run.no_graphs_file.exists()
        if refusal := warm_up(self.trainer, self.entry, graphs=graphs):
            print_stderr(f"{self.run.spec.label} trains without CUDA graphs: {refusal}.")
        self.state.warmup_seconds += perf_counter() - start
        if self.worker.device.type == "cuda":
            gc.collect()  # or what an earlier run has left would count as this one's memory
        self._open_slice()

    def _open_slice(self) -> None:
        """Start a new slice: a stretch of training on one device with the same performance options."""
        device = self.worker.device
        self.load = LoadMeter(device, self.worker.sharing * self.recipe.train.processes)
        self.state.slices.append(
            Slice(
                device=device_name(device),
                threads=self.state.threads if device.type == "cpu" else None,
                sharing=self.worker.sharing,
                train_seconds=0,
                harness=HARNESS["train"],
                ways=performance_options(self.trainer, self.worker.execution),
            )
        )

    def _train_epoch(self) -> None:
        end = self._position_after(len(self.state.history) + 1)
        while self.trainer.position < end:
            self.worker.check_stop()
            with self.load.measuring(), self._measuring_memory():
                seconds = self._timed_steps(end)
            self.state.add_steps(*self.ranks.drain(), seconds, outside_load=self.load.outside_load)
            options = performance_options(self.trainer, self.worker.execution)
            if self.trainer.replayer and options != self.state.slices[-1].ways:
                print_stderr(f"{self.run.spec.label} goes on without CUDA graphs: {self.trainer.replayer.refusal}.")
                self._open_slice()
            self._write_progress()
            # State that cannot be saved should fail its run now, not at the first preemption.
            self.trainer.state()
            if perf_counter() >= self.next_save:
                self._save()

    @contextmanager
    def _measuring_memory(self) -> Iterator[None]:
        """Record the peak of GPU memory. A CPU's is that of the process, with all its earlier runs, so it has none."""
        device = self.worker.device
        if device.type != "cuda":
            yield
            return
        torch.cuda.reset_peak_memory_stats(device)
        yield
        self.state.add_peak(torch.cuda.max_memory_allocated(device))

    def _timed_steps(self, end: int) -> float:
        """Train for one tick, or up to the position `end`, and return the seconds that it took."""
        synchronize(self.worker.device)
        start = perf_counter()
        deadline = start + min(TICK_SECONDS, self.save_every)
        self.ranks.advance()
        while self.trainer.position < end and perf_counter() < deadline and not self.worker.stop_requested():
            self.ranks.advance()
        synchronize(self.worker.device)
        return perf_counter() - start

    def _end_epoch(self) -> None:
        trainer = self.trainer
        trainer.method_networks.check_training()
        state = self.state
        index = len(state.history)
        epoch = self._epoch_after(index + 1)
        every = self.recipe.select.passes_between(trainer.method.replays, trainer.method.ends_with_partial_pass)
        scheduled = index % every == 0
        final = index == trainer.epochs - 1
        if not (scheduled or final):
            state.end_epoch(epoch, trainer.lr, None)
            return
        start = perf_counter()
        select = self.recipe.select
        candidate, model, validation = self._best_candidate()
        accuracy = self._selection_accuracy(validation)
        may_win = scheduled or self.recipe.final_epoch_competes
        wins_tie = accuracy == state.best_accuracy and select.ties == "clean" and validation.clean > state.best_clean
        if select.rule == "last" or (may_win and (accuracy > state.best_accuracy or wins_tie)):
            self.best = copy_weights(model)
            state.best_accuracy = accuracy
            state.best_clean = validation.clean
            state.best_epoch = epoch
        state.validation_seconds += perf_counter() - start
        state.end_epoch(epoch, trainer.lr, validation, candidate)

    def _best_candidate(self) -> tuple[Candidate | None, nn.Module, Validation]:
        """Validate the trainer's result. If the network competes with its moving average, the network wins ties."""
        trainer = self.trainer
        select = self.recipe.select
        if not (select.network_competes and trainer.has_average and select.rule != "last"):
            return None, trainer.result, self._validate(trainer.result)
        network = self._validate(trainer.learner.model)
        average = self._validate(trainer.result)
        if self._selection_accuracy(average) > self._selection_accuracy(network):
            return "average", trainer.result, average
        return "network", trainer.learner.model, network

    def _selection_accuracy(self, validation: Validation) -> float:
        return validation.clean if self.trainer.method.selects_on == "clean" else validation.robust

    def _validate(self, model: nn.Module) -> Validation:
        trainer = self.trainer
        if any(tensor.isnan().any() for tensor in model.state_dict().values()):
            raise Diverged(f"the weights hold NaN after step {trainer.position * trainer.method.replays}")
        return validate_model(model, self.validation_images, trainer.ball, self.state.precision, self.worker)

    def _write_progress(self, paused_after: int | None = None) -> None:
        trainer = self.trainer
        state = self.state
        fraction = min(1, trainer.position / self._position_after(self.passes))
        spent = state.train_seconds + state.validation_seconds
        self.lock.check()
        Progress(
            stage="train",
            detail=f"epoch {min(len(state.history) + 1, trainer.epochs)}/{trainer.epochs}",
            fraction=fraction,
            seconds_left=spent * (1 - fraction) / fraction if fraction else None,
            code=state.code,
            train_seconds=state.train_seconds,
            lost_seconds=self.lost_seconds,
            harness=HARNESS["train"],
            paused_after=paused_after,
        ).write(self.run.progress_file, durable=False)

    def _save(self) -> None:
        start = perf_counter()
        saved = {
            "trainer": self.trainer.state(),
            "generators": generator_states(self.trainer.noise),
            "ledger": self.state.model_dump(),
            "best": self.best,
        }
        with atomic_write(self.run.resume_file) as file:
            torch.save(saved, file)
            self.lock.check()
        end = perf_counter()
        self.next_save = end + max(self.save_every, (end - start) / MAX_SAVING_SHARE)

    def _finish(self) -> None:
        trainer = self.trainer
        state = self.state
        self.lock.check()
        save_weights(self.best, self.run.weights_file("best"))
        save_weights(copy_weights(trainer.result), self.run.weights_file("last"))
        counters = trainer.learner.counters
        share = trainer.position / trainer.length
        images = trainer.batches.samples * self.recipe.train.epochs * share
        if share < 1:
            print_stderr(f"{self.run.spec.label} stops early, since it has overfit catastrophically.")
        Training(
            **state.model_dump(include={"code", "precision", "validation_seconds", "warmup_seconds", "best_epoch"}),
            versions=versions("train", "torch"),
            slices=[part for part in state.slices if part.train_seconds],
            train_seconds=state.train_seconds,
            lost_seconds=self.lost_seconds,
            cost=trainer.forward_equivalents() / images,
            exact_cost=counters.exact_passes / images if state.precision != "fp32" else 0,
            history=state.history,
            stopped_early=share < 1,
        ).write(self.run.training_file)
        self.run.resume_file.unlink(missing_ok=True)
        self.run.history_file.unlink(missing_ok=True)
