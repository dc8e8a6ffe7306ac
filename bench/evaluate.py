"""Score a run, an external checkpoint or a RobustBench model, or a list of checkpoints into a leaderboard."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from functools import partial

from bench.core.cli import (
    MODEL_HELP,
    add_launch_flags,
    add_model_flags,
    command_parser,
    exit_with,
    int_up_to,
    print_stderr,
    user_path,
)
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.core.limits import MAX_IMAGES
from bench.core.progress import show_progress

SCORING_FLAGS = ("attacks", "size", "pgd_step", "search", "shard")
LIST_FLAGS = {"set", "results", "no_figures", "launcher", "cluster", "wait", "workers", "dry_run", "emit_sbatch"}
COMMON_FLAGS = {"name", "data", "model_dir"}


def parser() -> argparse.ArgumentParser:
    parser = command_parser("evaluate", __doc__)
    parser.add_argument("name", metavar="CHECKPOINT", help=f"{MODEL_HELP}; or LIST.toml")
    add_model_flags(parser)
    parser.add_argument("--attacks", metavar="pgd20,aa", help="default: pgd10,pgd20,pgd50-10,aa; sa for none")
    parser.add_argument("--size", type=int_up_to(MAX_IMAGES), metavar="N", help="the first N test images; default: all")
    parser.add_argument("--pgd-step", metavar="2/255", help="in pixel units; default: the run's, else eps/4")
    parser.add_argument(
        "--search", choices=["fp32", "tf32", "fast"], help="the attacks' precision; default: the run's, else fp32"
    )
    parser.add_argument(
        "--shard",
        type=int_up_to(MAX_IMAGES),
        metavar="N",
        help="images attacked together; default: the run's, else 500",
    )
    parser.add_argument(
        "--work", type=user_path, metavar="DIR", help="keeps finished work, to resume; default: ~/.cache/fatbench"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--add-to", type=user_path, metavar="DIR", help="become a row of this protocol's leaderboard")
    parser.add_argument("--title", help="of that row; default: the file's name")
    parser.add_argument("--export", type=user_path, metavar="DIR", help="write a run's model and RobustBench entry")
    many = parser.add_argument_group("for LIST.toml")
    many.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a protocol key")
    add_launch_flags(many, many)
    return parser


def main() -> int:
    flags = parser()
    args = flags.parse_args()
    defaults = vars(flags.parse_args(["CHECKPOINT"]))
    given = {key for key, value in vars(args).items() if value != defaults[key]} - COMMON_FLAGS
    if args.name.lower().endswith(".toml"):
        if misplaced := given - LIST_FLAGS:
            raise BadInput(
                f"{_flag(min(misplaced))} is for one model. A list describes its own checkpoints, and is scored as its "
                "protocol says: change that with --set, as in --set eval.size=1000"
            )
        return score_list(args)
    if misplaced := given & LIST_FLAGS:
        raise BadInput(f"{_flag(min(misplaced))} is for a list of checkpoints in a .toml file: leave it out")
    return score_one(args)


def _flag(key: str) -> str:
    return "--checkpoint" if key == "which" else f"--{key.replace('_', '-')}"


def score_list(args: argparse.Namespace) -> int:
    """Launch the scoring of a list's checkpoints. Return 1 if one of them failed, or else 0."""
    from bench.launch import launcher
    from bench.planning.checkpoint_list import read_list
    from bench.planning.list_plan import plan_list
    from bench.planning.planner import with_data

    listed = read_list(user_path(args.name), args.model_dir)
    options = launcher.options_from(args)
    make = partial(plan_list, listed, args.set, args.data, args.results, cache=not args.dry_run)
    with redirect_stdout(sys.stderr), show_progress("Checking the checkpoints"):  # a model may print
        plan = make() if args.dry_run else with_data(make)
    if args.dry_run:
        launcher.dry_run([plan], options)
    elif failures := launcher.launch([plan], options):
        failed = pluralize(failures, "checkpoint")
        print_stderr(f"{failed} failed. The same command tries again; python -m bench.status gives the causes.")
        return 1
    return 0


def score_one(args: argparse.Namespace) -> int:
    """Score one model in this process, and print its scores."""
    given = {key: value for key in SCORING_FLAGS if (value := getattr(args, key)) is not None}
    if args.add_to and (fixed := given.keys() - {"attacks"}):
        raise BadInput(f"--add-to scores as the leaderboard does: leave out {_flag(min(fixed))}")

    from bench.core.config import Eval
    from bench.core.parsing import validate
    from bench.evaluation.external.named_model import ModelOptions, load_named_model
    from bench.evaluation.external.sanity_checks import checked, properties_of
    from bench.evaluation.external.scores import as_launched, score_model, work_folder
    from bench.evaluation.model_checks import needs_gradient
    from bench.models.checkpoints.reference import CheckpointFile, RunCheckpoint
    from bench.planning.inputs import check_corruptions
    from bench.planning.measurements import plan_measurements
    from bench.records.columns import column_title
    from bench.reporting.model_scores import as_json, score_table
    from bench.reporting.render.formats import show
    from bench.tools.export import robustbench_entry

    settings = validate(Eval, given, "--")
    options = ModelOptions.model_validate(vars(args))
    add_to = None
    if args.add_to:
        from bench.launch.add_to import AddTo  # which brings in the planner and the tables

        add_to = AddTo.open(args.add_to)
        options = options.with_defaults_of(add_to.board.spec)
    with redirect_stdout(sys.stderr):  # a model may print
        loaded, setup = load_named_model(args.name, options, add_to.board.spec.shared.data if add_to else None)
    origin, dataset = loaded.origin, setup.dataset
    title = args.title or origin.title
    if options.file_keys and not isinstance(origin, CheckpointFile):
        raise BadInput(f"{origin.title} comes with its model: leave out {', '.join(map(_flag, options.file_keys))}")
    if isinstance(origin, RunCheckpoint):
        settings = validate(Eval, as_launched(origin.run, setup.threat) | given, "--")
    elif options.which:
        raise BadInput(f"--checkpoint chooses among a run's weights, and {origin.title} is not a run: leave it out")
    if add_to and not args.attacks:
        settings = settings.model_copy(update={"attacks": ()})
    measurements, files = plan_measurements(settings, setup.threat, len(dataset.test), loaded.outputs)
    check_corruptions(dataset, measurements)
    if add_to:
        measurements = add_to.measurements(setup, measurements if args.attacks else None)
    if args.export:
        robustbench_entry.check_export(loaded, args.export)

    with redirect_stdout(sys.stderr):
        properties = properties_of(loaded, dataset)
        refused = list(filter(needs_gradient, measurements)) if properties.without_gradient else []
        measurements = [each for each in measurements if each not in refused]
        spec, scores = add_to.find_row(loaded, title, setup) if add_to else (None, {})
        if missing := [each for each in measurements if each.name not in scores]:
            loaded = checked(loaded, dataset, setup.source.name, setup.threat, max(m.size for m in missing))
            folder = work_folder(loaded, dataset, args.work)
            scores |= score_model(loaded.model, dataset, missing, files, folder, loaded.notes, loaded.warnings)
    scores = {each.name: scores[each.name] for each in measurements}
    if args.json:
        print(json.dumps(as_json(scores)))
    else:
        show(score_table(title, scores))
    if add_to and spec:
        add_to.save_row(spec, scores)
        print_stderr(f"Added to {args.add_to / 'leaderboard.md'}")
    if refused:
        properties.refuse_without_gradient(column_title(refused[0].name))
    if args.export:
        robustbench_entry.export(loaded, setup, scores, args.export)
        print_stderr(f"Exported to {args.export}")
    return 0


if __name__ == "__main__":
    exit_with(main)
