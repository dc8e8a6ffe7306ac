"""Show each run as queued, running, done, paused, failed, stopped or damaged."""

from collections import Counter

from bench.core.cli import command_parser, exit_with, user_path
from bench.core.errors import BadInput
from bench.core.progress import show_progress


def main() -> int:
    parser = command_parser("status", __doc__)
    parser.add_argument(
        "--results", type=user_path, default="results", metavar="DIR", help="a results folder, or one protocol's"
    )
    parser.add_argument("--cancel", action="store_true", help="end the SLURM jobs of these runs, and no others")
    args = parser.parse_args()

    from bench.launch.slurm.cancel import cancel
    from bench.launch.status import overview, swept_settings
    from bench.records.run_folder import find_runs

    runs = find_runs(args.results)
    if not runs:
        raise BadInput(f"there are no runs in {args.results}: check --results, or start some with python -m bench.run")
    if args.cancel:
        cancel(args.results)
    swept = swept_settings(runs)
    with show_progress(f"Reading {len(runs):,} runs"):
        experiments = overview(runs)
    for experiment_dir, lines in experiments.items():
        states = Counter(state.name for _, state in lines)
        counts = ", ".join(f"{number} {name}" for name, number in states.items())
        print(f"{experiment_dir}{swept[experiment_dir]}: {counts}")
        width = max(len(label) for label, _ in lines)
        for label, state in lines:
            print(f"  {label:{width}}  {state.name:7}  {state.detail}".rstrip())
            if state.name == "failed" and state.log and state.log.exists():
                print(f"    log: {state.log}")
    return 0


if __name__ == "__main__":
    exit_with(main)
