"""Time training and scoring against common implementations. With --grid, time every row on this one device."""

import argparse
import json
from functools import partial

from bench.core.cli import add_data_flag, add_protocol_flags, command_parser, exit_with, int_up_to, user_path
from bench.core.errors import BadInput
from bench.core.limits import MAX_IMAGES, MAX_ROUNDS

# The rows that are timed against a plain loop.
# The variants are those that the plain loops compute, so that both sides do the same work.
TRAINING_BENCHMARKS = {
    "n-fgsm": "n-fgsm,n-fgsm+qub-static",
    "pgd-at": "pgd-at@variant=table1,pgd-at+qub-static@variant=table1",
    "trades": "trades@variant=table1",
    "fgsm-ga": "fgsm-ga@variant=table1",
}


def main() -> int:
    parser = command_parser("speed", __doc__)
    add_protocol_flags(parser, "default: cifar10")
    add_data_flag(parser)
    parser.add_argument(
        "--only",
        choices=["training", *TRAINING_BENCHMARKS, "processes", "loading", "scoring", "pgd", "aa", "commands"],
        help="training or scoring alone, or a single benchmark",
    )
    parser.add_argument("--rounds", type=int_up_to(MAX_ROUNDS), default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "--images", type=int_up_to(MAX_IMAGES), metavar="N", help="to attack; default: 64, or 500 on a GPU"
    )
    parser.add_argument("--compile", action="store_true", help="also time training with torch.compile")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--grid", help="time these rows, for the Fair time column of their leaderboard")
    parser.add_argument("--sweep", action="append", default=[], metavar="KEY=A,B,C", help="as in bench.run")
    parser.add_argument("--results", type=user_path, default="results", metavar="DIR", help="default: results")
    args = parser.parse_args()
    if args.sweep and not args.grid:
        raise BadInput("--sweep makes rows of a grid: add --grid")
    if args.grid and (args.only or args.images or args.compile):
        raise BadInput(
            "--grid times its rows' training as the protocol sets it: leave out --only, --images and --compile"
        )
    if args.only == "processes" and (args.images or args.compile):
        raise BadInput("--only processes times training as the protocol sets it: leave out --images and --compile")
    if args.only == "commands":
        return _time_commands(args)

    from bench.planning.planner import make_plan, with_data
    from bench.reporting.render.formats import show
    from bench.tools.speed import loading, suite

    rows = TRAINING_BENCHMARKS | {"processes": "n-fgsm"}
    plan_it = partial(
        make_plan,
        args.protocol or "cifar10",
        args.grid or rows.get(args.only) or ",".join(TRAINING_BENCHMARKS.values()),
        assignments=[*args.set, "seeds=0"],
        sweeps=args.sweep,
        plugins=args.plugin,
        data=args.data,
        results=args.results,
    )
    if args.grid:
        report = suite.fair_times(with_data(plan_it), args.rounds)
    elif args.only == "loading":
        report = loading.measure_loading(args.rounds)
    elif args.only == "processes":
        report = suite.compare_processes(plan_it, args.rounds)
    else:
        report = suite.compare(plan_it(), args.only, args.rounds, args.images, args.compile)
    if args.json:
        print(json.dumps(report))
    else:
        show(loading.loading_table(report) if args.only == "loading" else suite.as_table(report))
    return 0


def _time_commands(args: argparse.Namespace) -> int:
    if args.images or args.compile or args.protocol or args.set or args.plugin:
        raise BadInput("--only commands makes its own inputs: give only --data, --rounds and --json")

    from bench.reporting.render.formats import show
    from bench.tools.speed.commands import commands_table, time_commands

    report = time_commands(args.data, args.rounds)
    if args.json:
        print(json.dumps(report))
    else:
        show(commands_table(report))
    return 0


if __name__ == "__main__":
    exit_with(main)
