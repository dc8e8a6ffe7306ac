"""Check that a grid will run correctly on this machine or cluster, and time it. Run this before a large launch."""

import argparse

from bench.core.cli import add_data_flag, add_protocol_flags, command_parser, exit_with, user_path


def parser() -> argparse.ArgumentParser:
    parser = command_parser("doctor", __doc__)
    parser.add_argument("--grid", default="all", help="as in bench.run; default: all")
    add_protocol_flags(parser, "default: cifar10 with a GPU or --cluster, else digits")
    add_data_flag(parser)
    parser.add_argument("--results", type=user_path, default="results", metavar="DIR", help="default: results")
    parser.add_argument("--cluster", type=user_path, metavar="FILE", help="a SLURM profile: check in one short job")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def main() -> int:
    args = parser().parse_args()
    from bench.launch import launcher
    from bench.planning.plan_warnings import print_plan_warnings
    from bench.tools.doctor.check_process import PlanArgs
    from bench.tools.doctor.checks import Doctor
    from bench.tools.doctor.cluster import run_checks_in_job
    from bench.tools.doctor.report import as_text

    kind, profile = launcher.choose_launcher("slurm" if args.cluster else "local", args.cluster, None)
    options = launcher.Options(kind, profile)
    protocol = launcher.default_protocol(kind) if args.protocol is None else args.protocol
    plan_args = PlanArgs(
        protocol, args.grid, tuple(args.set), tuple(args.plugin), args.data, args.results, launcher.device_kind(options)
    )
    plan = plan_args.plan()
    print_plan_warnings(plan)
    at_once = launcher.runs_at_once(options, len(plan.specs))
    if args.cluster:
        report = run_checks_in_job(plan_args, plan, profile, at_once)
    else:
        report = Doctor(plan_args, plan, at_once).run_checks()
    print(report.model_dump_json() if args.json else as_text(report))
    return 0 if report.passed else 1


if __name__ == "__main__":
    exit_with(main)
