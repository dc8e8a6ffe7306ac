"""Train and score a grid of rows under a protocol, and write its leaderboard. Finished work is never repeated."""

import argparse
import traceback
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from bench.core.cli import (
    add_data_flag,
    add_launch_flags,
    add_protocol_flags,
    command_parser,
    exit_with,
    int_up_to,
    print_stderr,
    seconds,
)
from bench.core.errors import BadInput
from bench.core.formatting import pluralize
from bench.core.limits import MAX_EPOCHS
from bench.records.published import AUTHORS_PREFIX

if TYPE_CHECKING:
    from bench.planning.planner import Plan


def parser() -> argparse.ArgumentParser:
    parser = command_parser("run", __doc__)
    what = parser.add_argument_group("what to run")
    rows = what.add_mutually_exclusive_group()
    rows.add_argument(
        "--grid",
        help="all, table1, single-step, plain, or names and globs: 'n-fgsm*,trades@beta=3'; !NAME leaves rows out",
    )
    rows.add_argument("--list", action="store_true", help="show every method, and stop")
    add_protocol_flags(what, "default: cifar10 with a GPU or a cluster, else digits; authors-METHOD needs no --grid")
    what.add_argument("--seeds", metavar="0,1,2", help="default: the protocol's")
    what.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="any key: a row, or an experiment, for each combination",
    )
    what.add_argument(
        "--redo", action="store_true", help="train again where a method's code has changed or its weights were deleted"
    )
    what.add_argument(
        "--same-results",
        action="store_true",
        help="keep the runs of an edited method, if its old and new code agree on a miniature run",
    )
    what.add_argument(
        "--new-defaults", action="store_true", help="train anew where stored runs have an earlier release's defaults"
    )
    what.add_argument(
        "--stop-after",
        type=int_up_to(MAX_EPOCHS),
        metavar="EPOCHS",
        help="pause each run after this many epochs, on its full schedule; a later launch goes on",
    )
    add_data_flag(what)

    how = parser.add_argument_group("how to run it")
    instead = parser.add_argument_group("instead of launching").add_mutually_exclusive_group()
    add_launch_flags(how, instead)
    how.add_argument("--save-every", type=seconds, default=60, metavar="SECONDS", help="for resuming; default: 60")
    instead.add_argument(
        "--array-task", action="store_true", help="in a SLURM array, do the run with this task's index"
    )
    instead.add_argument("--debug", action="store_true", help="run a few steps of one row in this process")
    instead.add_argument("--fetch", action="store_true", help="check or download the data, and stop")
    return parser


def main() -> int:
    args = parser().parse_args()
    if args.list:
        from bench.launch.method_list import method_table
        from bench.reporting.render.formats import show

        show(method_table(args.plugin))
        return 0
    grid = _authors_method(args.protocol) if args.grid is None else args.grid
    here = args.debug or args.fetch or args.array_task
    if args.same_results and here:
        raise BadInput("--same-results does not go with --debug, --fetch or --array-task: give it once without them")
    if args.array_task:
        from bench.launch.slurm.array_job import listen_for_signals

        listen_for_signals()
    from bench.launch import debug, launcher
    from bench.planning.new_runs import check_command
    from bench.planning.plan_warnings import print_plan_warnings
    from bench.planning.planner import download_missing, make_plan
    from bench.planning.sweep import make_plans

    options = replace(launcher.options_from(args, here=here), save_every=args.save_every, redo=args.redo)
    assignments = list(args.set)
    if args.seeds is not None:
        assignments.append(f"seeds={args.seeds}")
    protocol = launcher.default_protocol(options.launcher) if args.protocol is None else args.protocol
    paths = {"plugins": args.plugin, "data": args.data, "results": args.results}
    plan_one = partial(make_plan, protocol, grid, cache=not args.dry_run, stop_after=args.stop_after, **paths)
    plan_all = partial(make_plans, plan_one, assignments, args.sweep)
    try:
        plans = plan_all()
    except BadInput as error:
        if args.debug and error.__cause__:
            traceback.print_exception(error.__cause__)
        raise
    starts_runs = not (args.debug or args.fetch)
    if starts_runs:
        check_command(plans, parser().prog, new_defaults=args.new_defaults)
    print_plan_warnings(*plans)
    if args.dry_run:
        _keep_unchanged_runs(plans, args)
        launcher.dry_run(plans, options)
        return 0
    if args.debug:
        debug.check_one_row(plans)
    if args.array_task:
        from bench.launch.array_task import run_array_task

        return run_array_task(plans, options)
    if args.protocol is None and protocol == "cifar10" and not (here or args.emit_sbatch):
        launcher.confirm(plans, options)
    if download_missing(plans):
        before, plans = plans, plan_all()
        if starts_runs:
            check_command(plans, parser().prog, new_defaults=args.new_defaults)
        print_plan_warnings(*plans, already_printed=before)
    _keep_unchanged_runs(plans, args)
    if args.debug:
        debug.debug(plans[0])
    elif args.fetch:
        for name in dict.fromkeys(plan.source.name for plan in plans):
            print_stderr(f"{name} is ready.")
    elif failures := launcher.launch(plans, options):
        print_stderr(
            f"{pluralize(failures, 'run')} failed. The same command tries again; python -m bench.status says why."
        )
        return 1
    return 0


def _keep_unchanged_runs(plans: "list[Plan]", args: argparse.Namespace) -> None:
    if args.same_results:
        from bench.tools.same_results.keep import keep_unchanged_runs

        keep_unchanged_runs(plans, redo=args.redo, dry_run=args.dry_run)


def _authors_method(protocol: str | None) -> str:
    """Return the method whose own recipe a protocol is. No other protocol can do without `--grid`."""
    if protocol is None or not protocol.startswith(AUTHORS_PREFIX) or protocol.endswith(".toml"):
        raise BadInput("--grid is required, as in --grid n-fgsm. --list shows every method")
    return protocol.removeprefix(AUTHORS_PREFIX)


if __name__ == "__main__":
    exit_with(main)
