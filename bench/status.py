"""Show each run as queued, running, done, failed or stopped."""

from collections import Counter

from bench.common.console import command_parser, exit_with, say, user_path
from bench.common.errors import BadInput


def main() -> int:
    parser = command_parser("status", __doc__)
    parser.add_argument(
        "--results", type=user_path, default="results", metavar="DIR", help="a results folder, or one protocol's"
    )
    parser.add_argument("--cancel", action="store_true", help="end the SLURM jobs of these runs, and no others")
    args = parser.parse_args()

    from bench.schema.storage import Unreadable
    from bench.slurm.cancel import cancel
    from bench.store.runs import find_runs
    from bench.store.state import state_without_accounting, with_accounting

    runs = find_runs(args.results)
    if not runs:
        raise BadInput(f"there are no runs in {args.results}: check --results, or start some with python -m bench.run")
    tables = list(dict.fromkeys(run.table for run in runs))
    if args.cancel:
        for table in tables:
            cancel(table)
    specs = {}
    found = {}
    for run in runs:
        try:
            specs[run] = run.spec
            found[run] = state_without_accounting(run)
        except Unreadable as error:
            say(f"warning: skipped a run: {error}")
    found = with_accounting(found)
    for table in tables:
        states = [(specs[run], state) for run, state in found.items() if run.table == table]
        tally = Counter(state.name for _, state in states)
        print(f"{table}: {', '.join(f'{number} {name}' for name, number in tally.items())}")
        width = max((len(spec.label) for spec, _ in states), default=0)
        for spec, state in sorted(states, key=lambda pair: (pair[0].row.order, pair[0].row.name, pair[0].seed)):
            print(f"  {spec.label:{width}}  {state.name:7}  {state.detail}".rstrip())
            if state.name == "failed" and state.log and state.log.exists():
                print(f"    log: {state.log}")
    return 0


if __name__ == "__main__":
    exit_with(main)
