"""Build a paper's tables, figures and supplement from records, or say which launches are still missing."""

from bench.core.cli import add_data_flag, command_parser, exit_with, user_path


def main() -> int:
    parser = command_parser("paper", __doc__)
    parser.add_argument("file", type=user_path, metavar="FILE.toml", help="it names the tables and figures")
    parser.add_argument("--results", type=user_path, action="extend", nargs="+", metavar="DIR", help="default: results")
    add_data_flag(parser)
    parser.add_argument("--out", type=user_path, metavar="DIR", help="default: generated, beside the file")
    parser.add_argument("--draft", action="store_true", help="build what can be built while runs are missing")
    args = parser.parse_args()

    from bench.core.progress import show_progress
    from bench.reporting.paper.build import build

    results = args.results or [user_path("results")]
    out = args.out or args.file.parent / "generated"
    with show_progress("Building the paper"):
        is_complete = build(args.file, results, args.data, out, draft=args.draft)
    return 0 if is_complete or args.draft else 1


if __name__ == "__main__":
    exit_with(main)
