"""The training stage of one run: the loop with its clock, probes, checkpoint selection and resume state."""

from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from bench.core.cli import say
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
from bench.training.build import build_trainer, performance_options, training_kernels
from bench.training.graphs.replayer import CaptureFailed
from bench.training.method_settings import build_method
from bench.training.metrics import metrics_logger
from bench.training.randomness import NoiseSource, generator_states, restore_generators
from bench.training.ranks import Leader
from bench.training.selection import best_candidate
from bench.training.train_state import TrainState, saved_state
from bench.training.trainer import Diverged
from bench.training.warm_up import warm_up
from methods.core.registry import Entry

# How often the loop waits for the device, to read the losses and to report progress.
TICK_SECONDS = 2.0
# A large state on a slow disk is saved less often than asked, so that saving takes at most this share of the time.
MAX_SAVING_SHARE = 0.05


class TrainingStage:
    """The training of one run, from its saved state if it has one. `save_every` is the seconds between saves."""

    def __init__(
        self,
        run: RunFolder,
        entry: Entry,
        code: str,
        dataset: Dataset,
        place: WorkerContext,
        claim: Lock,
        save_every: float,
    ) -> None:
        self.run = run
        self.entry = entry
        self.place = place
        self.claim = claim
        self.save_every = save_every
        self.recipe = run.spec.recipe
        assert self.recipe.train.processes == (place.team.size if place.team else 1)
        self.probe_images = dataset.split(self.recipe.select.split, self.recipe)[: self.recipe.select.size]
        remove_leftovers(run.resume_file)
        saved = saved_state(run)
        self.ledger = self._open_ledger(saved, code)
        torch.set_num_threads(self.ledger.threads)

        method = partial(build_method, entry, run.spec.row)
        self.trainer = build_trainer(run.spec, partial(new_model, run), method, dataset, place, self.ledger.precision)
        assert isinstance(self.trainer.noise, NoiseSource)
        self.noise = self.trainer.noise
        self.leader = Leader(self.trainer, place.team)
        self.best: Weights = {}
        if saved:
            self.trainer.restore(saved["trainer"])
            restore_generators(saved["generators"], self.noise)
            self.best = saved["best"]
        self.passes = self.trainer.epochs  # over the data, up to the end or the pause
        self.lost_seconds = 0.0
        if (before := run.progress()) and before.stage == "train":
            self.lost_seconds = before.lost_seconds + max(0, before.train_seconds - self.ledger.train_seconds)
        self.next_save = perf_counter() + save_every

    def train(self, stop_after: int | None = None) -> None:
        """Train to the end, or save and pause after the epoch `stop_after`.

        This raises Stopped, after saving, on request, and Restart if a capture fails.
        """
        replays = self.trainer.method.replays
        if stop_after:
            self.passes = stop_after // replays
        self._report()
        history = self.ledger.history
        epochs = self.trainer.epochs * replays
        try:
            with metrics_logger(self.run, epochs, history) as journal, training_kernels(self.place.execution):
                self._warm_up()
                while len(history) < self.passes and not self._is_given_up():
                    self._train_epoch()
                    self._close_epoch()
                    journal.add(history)
        except Stopped:
            self._save()
            self.leader.dismiss()
            raise
        except CaptureFailed as error:
            say(f"warning: a CUDA graph could not be captured ({error}). The run goes on without, in a new process.")
            write_text(self.run.no_graphs_file, f"{error}\n")
            raise Restart from error
        if len(history) == self.trainer.epochs or self._is_given_up():
            self._finish()
        else:
            self._save()
            self._report(paused_after=history[-1].epoch)
        self.leader.dismiss()

    def _is_given_up(self) -> bool:
        """Return whether the run has been collapsed for as many probes as the protocol waits."""
        patience = self.recipe.select.stop_collapsed
        if patience is None or not self.run.spec.row.steps:
            return False
        return len(validations_since_overfitting(self.ledger.history)) >= patience

    def _open_ledger(self, saved: dict[str, Any] | None, code: str) -> TrainState:
        device = self.place.device
        if saved:
            upgrade_resume_state(saved)
            ledger = TrainState(**saved["ledger"])
        else:
            precision = resolve_precision(self.recipe.train.precision, device)
            ledger = TrainState(code=code, precision=precision, threads=self.recipe.train.threads or self.place.threads)
        if ledger.code != code:
            raise BadInput("the method's code has changed since this run began: launch it again to start it afresh")
        if ledger.precision == "bf16" and (warning := emulation_warning("this run", device)):
            say(warning)
        return ledger

    def _warm_up(self) -> None:
        start = perf_counter()
        self.leader.begin(self.ledger.precision)
        graphs = self.place.execution.graphs and not self.run.no_graphs_file.exists()
        if refusal := warm_up(self.trainer, self.entry, graphs=graphs):
            say(f"{self.run.spec.label} trains without CUDA graphs: {refusal}.")
        self.ledger.warmup_seconds += perf_counter() - start
        self._open_slice()

    def _open_slice(self) -> None:
        device = self.place.device
        self.ledger.slices.append(
            Slice(
                device=device_name(device),
                threads=self.ledger.threads if device.type == "cpu" else None,
                sharing=self.place.sharing,
                train_seconds=0,
                harness=HARNESS["train"],
                ways=performance_options(self.trainer, self.place.execution),
            )
        )

    def _train_epoch(self) -> None:
        end = (len(self.ledger.history) + 1) * len(self.trainer.batches)
        while self.trainer.position < end:
            self.place.check_stop()
            synchronize(self.place.device)
            start = perf_counter()
            deadline = start + min(TICK_SECONDS, self.save_every)
            self.leader.advance()
            while self.trainer.position < end and perf_counter() < deadline and not self.place.stop_requested():
                self.leader.advance()
            synchronize(self.place.device)
            seconds = perf_counter() - start
            self.ledger.add_steps(*self.leader.drain(), seconds)
            if (
                self.trainer.replayer
                and performance_options(self.trainer, self.place.execution) != self.ledger.slices[-1].ways
            ):
                say(f"{self.run.spec.label} goes on without CUDA graphs: {self.trainer.replayer.refusal}.")
                self._open_slice()
            self._report()
            # State that cannot be saved should fail its run now, not at the first preemption.
            self.trainer.state()
            if perf_counter() >= self.next_save:
                self._save()

    def _close_epoch(self) -> None:
        trainer = self.trainer
        ledger = self.ledger
        index = len(ledger.history)
        epoch = (index + 1) * trainer.method.replays
        scheduled = index % self.recipe.select.every == 0
        final = index == trainer.epochs - 1
        if not (scheduled or final):
            ledger.close_epoch(epoch, trainer.lr, None)
            return
        start = perf_counter()
        select = self.recipe.select
        found = best_candidate(trainer, select, self._probe)
        may_win = scheduled or self.recipe.final_epoch_competes
        if select.rule == "last" or (may_win and found.beats(ledger, select)):
            self.best = copy_weights(found.model)
            ledger.best_accuracy = found.accuracy
            ledger.best_clean = found.probe.clean
            ledger.best_epoch = epoch
        ledger.validation_seconds += perf_counter() - start
        ledger.close_epoch(epoch, trainer.lr, found.probe, found.name)

    def _probe(self, model: nn.Module) -> Validation:
        trainer = self.trainer
        if any(tensor.isnan().any() for tensor in model.state_dict().values()):
            raise Diverged(f"the weights hold NaN after step {trainer.position * trainer.method.replays}")
        return validate_model(model, self.probe_images, trainer.ball, self.ledger.precision, self.place)

    def _report(self, paused_after: int | None = None) -> None:
        trainer = self.trainer
        ledger = self.ledger
        fraction = min(1, trainer.position / (self.passes * len(trainer.batches)))
        spent = ledger.train_seconds + ledger.validation_seconds
        self.claim.check()
        Progress(
            stage="train",
            detail=f"epoch {min(len(ledger.history) + 1, trainer.epochs)}/{trainer.epochs}",
            fraction=fraction,
            seconds_left=spent * (1 - fraction) / fraction if fraction else None,
            code=ledger.code,
            train_seconds=ledger.train_seconds,
            lost_seconds=self.lost_seconds,
            harness=HARNESS["train"],
            paused_after=paused_after,
        ).write(self.run.progress_file, durable=False)

    def _save(self) -> None:
        start = perf_counter()
        state = {
            "trainer": self.trainer.state(),
            "generators": generator_states(self.noise),
            "ledger": self.ledger.model_dump(),
            "best": self.best,
        }
        with atomic_write(self.run.resume_file) as file:
            torch.save(state, file)
            self.claim.check()
        end = perf_counter()
        self.next_save = end + max(self.save_every, (end - start) / MAX_SAVING_SHARE)

    def _finish(self) -> None:
        trainer = self.trainer
        ledger = self.ledger
        self.claim.check()
        save_weights(self.best, self.run.weights_file("best"))
        save_weights(copy_weights(trainer.result), self.run.weights_file("last"))
        counters = trainer.learner.counters
        share = len(ledger.history) / trainer.epochs
        images = trainer.batches.samples * self.recipe.train.epochs * share
        if share < 1:
            say(f"{self.run.spec.label} stops early, since it has collapsed.")
        Training(
            **ledger.model_dump(include={"code", "precision", "validation_seconds", "warmup_seconds", "best_epoch"}),
            versions=versions("train", "torch"),
            slices=[part for part in ledger.slices if part.train_seconds],
            train_seconds=ledger.train_seconds,
            lost_seconds=self.lost_seconds,
            cost=counters.passes / images,
            exact_cost=counters.exact_passes / images if ledger.precision != "fp32" else 0,
            history=ledger.history,
            stopped_early=share < 1,
        ).write(self.run.training_file)
        self.run.resume_file.unlink(missing_ok=True)
        self.run.history_file.unlink(missing_ok=True)
