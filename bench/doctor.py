"""Check that a grid will run rightly on this machine or cluster, and time it. Run this before a large launch."""

import argparse

from bench.core.cli import add_data, add_protocol, command_parser, exit_with, say, user_path


def parser() -> argparse.ArgumentParser:
    parser = command_parser("doctor", __doc__)
    parser.add_argument("--grid", default="all", help="as in bench.run; default: all")
    add_protocol(parser, "default: cifar10 with a GPU or --cluster, else digits")
    add_data(parser)
    parser.add_argument("--results", type=user_path, default="results", metavar="DIR", help="default: results")
    parser.add_argument("--cluster", type=user_path, metavar="FILE", help="a SLURM profile: check in one short job")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main() -> int:
    args = parser().parse_args()
    from bench.launch import launcher as grid
    from bench.planning.plan_warnings import print_plan_warnings
    from bench.tools.doctor.check_process import PlanArgs
    from bench.tools.doctor.checks import Examination
    from bench.tools.doctor.cluster import examine_in_a_job
    from bench.tools.doctor.report import as_text

    launcher, profile = grid.choose_launcher("slurm" if args.cluster else "local", args.cluster, None)
    options = grid.Options(launcher, profile)
    protocol = args.protocol
    if protocol is None:
        protocol, why = grid.default_protocol(launcher)
        say(f"Protocol {protocol}, since {why}. Choose another with --protocol.")
    referral = PlanArgs(
        protocol, args.grid, tuple(args.set), tuple(args.plugin), args.data, args.results, grid.device_kind(options)
    )
    plan = referral.plan()
    print_plan_warnings(plan)
    at_once = grid.runs_at_once(options, len(plan.specs))
    if args.cluster:
        report = examine_in_a_job(referral, plan, profile, at_once)
    else:
        report = Examination(referral, plan, at_once).carry_out()
    print(report.model_dump_json() if args.json else as_text(report))
    return 0 if report.passed else 1


if __name__ == "__main__":
    exit_with(main)
