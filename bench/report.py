"""Write the leaderboards of results folders, from their records alone."""

import errno

from bench.core.cli import command_parser, exit_with, user_path
from bench.core.errors import BadInput


def main() -> int:
    parser = command_parser("report", __doc__)
    parser.add_argument(
        "--results", type=user_path, action="extend", nargs="+", metavar="DIR", help="several are read as one"
    )
    parser.add_argument("--out", type=user_path, metavar="DIR", help="where to write; default: the first --results")
    parser.add_argument("--no-figures", action="store_true", help="write the tables only")
    paper = parser.add_argument_group("leaderboards side by side")
    paper.add_argument("--paper", metavar="A,B", help="write paper.* with these leaderboards side by side")
    paper.add_argument("--rows", metavar="GRID", help="names and globs, in the order wanted; default: all")
    paper.add_argument("--columns", metavar="sa,aa", help="default: clean accuracy and the strongest attack")
    args = parser.parse_args()
    if (args.rows or args.columns) and not args.paper:
        raise BadInput("--rows and --columns shape the table of --paper: add it, as in --paper cifar10,cifar100")

    from bench.core.progress import show_progress
    from bench.reporting.leaderboard import write

    folders = args.results or [user_path("results")]
    try:
        with show_progress("Writing the tables and figures"):
            if args.paper:
                write.paper(folders, args.out, args.paper, args.rows or "*", args.columns)
            else:
                write.report(folders, args.out, figures=not args.no_figures)
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES) or str(error.filename).endswith(".json"):
            raise
        raise BadInput(
            f"the tables cannot be written in {args.out or folders[0]} ({error.strerror}): choose a folder with --out"
        ) from None
    return 0


if __name__ == "__main__":
    exit_with(main)
