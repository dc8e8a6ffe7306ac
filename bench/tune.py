"""Tune every row of a grid with the same number of trials, and write the winners as a protocol. It resumes."""

import argparse
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.core.cli import (
    add_data_flag,
    add_launch_flags,
    add_protocol_flags,
    command_parser,
    exit_with,
    int_up_to,
    print_stderr,
    user_path,
)
from bench.core.formatting import pluralize, split_list
from bench.core.limits import MAX_IMAGES, MAX_RUNS

STOP_SHARE = 0.5


def parser() -> argparse.ArgumentParser:
    parser = command_parser("tune", __doc__)
    what = parser.add_argument_group("what to tune")
    what.add_argument("--grid", required=True, help="rows, as for bench.run: 'n-fgsm*,fgsm-rs'")
    what.add_argument("--trials", required=True, type=int_up_to(MAX_RUNS), metavar="N", help="for each row")
    what.add_argument("--out", required=True, type=user_path, metavar="FILE.toml", help="the protocol to write")
    add_protocol_flags(what, "default: cifar10 with a GPU or a cluster, else digits")
    what.add_argument(
        "--images",
        type=int_up_to(MAX_IMAGES),
        metavar="N",
        help="training images to hold out and judge trials on; default: 1,000, or a tenth of small data",
    )
    what.add_argument(
        "--stop-hopeless", action="store_true", help="stop a trial that is no better than chance after half its epochs"
    )
    what.add_argument("--redo", action="store_true", help="repeat trials that failed, or whose method has been edited")
    add_data_flag(what)
    how = parser.add_argument_group("how to run it")
    add_launch_flags(how, how)
    return parser


def main() -> int:
    args = parser().parse_args()
    from bench.launch import launcher
    from bench.planning.new_runs import check_new_runs
    from bench.planning.plan_warnings import print_plan_warnings
    from bench.planning.planner import download_missing, make_plan
    from bench.reporting.render.formats import show
    from bench.tools.tuning import report
    from bench.tools.tuning.protocol_file import check_out_file, write_protocol
    from bench.tools.tuning.study import plan_study

    options = replace(launcher.options_from(args), redo=args.redo, figures=False, show=False)
    protocol = launcher.default_protocol(options.launcher) if args.protocol is None else args.protocol
    paths = {"plugins": args.plugin, "data": args.data, "results": args.results}
    make = partial(make_plan, protocol, cache=not args.dry_run, **paths)
    stop_share = STOP_SHARE if args.stop_hopeless else None
    plan = partial(plan_study, make, args.grid, args.set, args.trials, args.images, stop_share)
    study = plan()
    command = _command(args, protocol)
    check_out_file(args.out, study.defaults.protocol, study.rows, study.budget(command))
    if not args.dry_run and download_missing([study.plan]):
        study = plan()
    check_new_runs([study.plan], new_defaults=True)
    print_plan_warnings(study.defaults)
    if not args.redo:
        study.refuse_edited_methods()
    trials = study.plan if args.redo else study.without_failures()
    if args.dry_run:
        launcher.dry_run([trials], options)
        return 0
    if args.protocol is None and protocol == "cifar10" and not args.emit_sbatch:
        launcher.confirm([trials], options)
    if trials.specs:
        launcher.launch([trials], options)
    for name, row in study.rows.items():
        if all(map(study.failure, row.specs)) and (first := study.failure(row.specs[0])):
            print_stderr(f"Every trial of {name} failed, the first with {first.cause}. --redo tries again.")
            return 1
    if waiting := study.unfinished():
        print_stderr(f"{pluralize(waiting, 'trial')} to go. The same command goes on, and then writes {args.out}.")
        return 0
    tuning = study.result(command)
    write_protocol(args.out, study.defaults.protocol, tuning)
    folder = args.out.with_name(f"{args.out.stem}-trials")
    report.write_trials(folder, tuning, figures=not args.no_figures)
    show(report.winners_table(tuning))
    print_stderr(f"Written to {args.out} and {folder / 'trials.md'}. Train the winners with --protocol {args.out}.")
    return 0


def _command(args: argparse.Namespace, protocol: str) -> str:
    """Return the flags that decide the result. Records hold it, so it names files without their folders."""
    words = ["python", "-m", "bench.tune", "--protocol", Path(protocol).name]
    words += [word for plugin in args.plugin for word in ("--plugin", plugin.name)]
    words += [word for assignment in args.set for word in ("--set", _without_folders(assignment))]
    words += ["--grid", args.grid, "--trials", str(args.trials)]
    if args.images:
        words += ["--images", str(args.images)]
    if args.stop_hopeless:
        words.append("--stop-hopeless")
    return shlex.join([*words, "--out", args.out.name])


def _without_folders(assignment: str) -> str:
    key, _, value = assignment.partition("=")
    names_files = key.strip() in ("data.name", "data.extra", "model.name", "model.weights", "eval.attacks")
    return f"{key}={','.join(Path(item).name for item in split_list(value))}" if names_files else assignment


if __name__ == "__main__":
    exit_with(main)
