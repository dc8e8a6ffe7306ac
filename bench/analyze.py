"""What reviewers ask about a model, and the analyses of the QUB and TRADES papers. Each writes numbers and a figure."""

import argparse
import math
from functools import partial
from pathlib import Path

from bench.core.cli import (
    MODEL_HELP,
    add_data_flag,
    add_model_flags,
    add_protocol_flags,
    command_parser,
    exit_with,
    int_up_to,
    user_path,
)
from bench.core.errors import BadInput
from bench.core.limits import MAX_EPOCHS, MAX_IMAGES, MAX_STEPS

MAX_EXAMPLES = 12
ANALYSES = {
    "masking": "the checks for masked gradients, as an appendix for a paper",
    "examples": "test images before and after an attack",
    "classes": "per-class and worst-class accuracy, from stored scores",
    "qub": "what QUB changes, beside the QUB paper's Table 1, from stored scores",
    "landscape": "the loss around one test image, for models side by side",
    "eigenvalue": "the dominant eigenvalue of the input Hessian",
    "sparsity": "adversarial sparsity",
    "transfer": "the black-box matrix of source against target",
    "tradeoff": "TRADES over a range of beta: natural and boundary error",
    "tightness": "TRADES's bound on MNIST 1 against 3",
}


def positive_numbers(text: str) -> list[float]:
    """Return the distinct numbers in a list such as "2,3,4", in ascending order. Each must be positive and finite."""
    numbers = sorted({float(item) for item in text.split(",")})
    if not all(0 < number < math.inf for number in numbers):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive numbers")
    return numbers


def parser() -> argparse.ArgumentParser:
    parser = command_parser("analyze", __doc__)
    choices = parser.add_subparsers(dest="analysis", required=True)
    sub = {
        name: choices.add_parser(name, help=about, description=about, allow_abbrev=False, conflict_handler="resolve")
        for name, about in ANALYSES.items()
    }
    for name in ("masking", "examples", "landscape", "eigenvalue", "sparsity", "transfer"):
        sub[name].add_argument("names", nargs="+", metavar="CHECKPOINT", help=MODEL_HELP)
        add_model_flags(sub[name])
    for name in ("masking", "examples"):
        sub[name].add_argument(
            "--checkpoint", dest="which", choices=["best", "last"], help="of a run; default: its leaderboard's"
        )
    sub["masking"].add_argument(
        "--source", action="append", default=[], metavar="CHECKPOINT", help="a further model to transfer images from"
    )
    sub["examples"].add_argument("--attack", default="pgd20", help="default: %(default)s")
    sub["examples"].add_argument(
        "--size", type=int_up_to(MAX_EXAMPLES), default=8, metavar="N", help="images; default: %(default)s"
    )
    sub["landscape"].add_argument("--image", type=int, default=0, metavar="N", help="of the test set; default: 0")
    for name, size in (("masking", 1000), ("eigenvalue", 100), ("sparsity", 100), ("transfer", 1000)):
        sub[name].add_argument(
            "--size", type=int_up_to(MAX_IMAGES), default=size, metavar="N", help=f"images; default: {size}"
        )
    sub["transfer"].add_argument(
        "--steps", type=int_up_to(MAX_STEPS), default=20, metavar="K", help="of PGD; default: 20"
    )

    classes = sub["classes"]
    classes.add_argument(
        "folders", nargs="+", type=user_path, metavar="FOLDER", help="an experiment's folder, or some of its runs"
    )
    classes.add_argument("--attack", help="a stored column; default: the worst case over all of them")
    add_data_flag(classes)
    qub = sub["qub"]
    qub.add_argument("folder", type=user_path, metavar="FOLDER", help="an experiment's folder")
    qub.add_argument("--attack", help="a stored column; default: the strongest")
    for each in (classes, qub):
        each.add_argument("--leaderboard", metavar="leaderboard-last", help="default: the one with the most runs")

    tradeoff = sub["tradeoff"]
    tradeoff.add_argument("--betas", default="0.1,0.4,1,2,4,6", metavar="A,B,C", help="default: %(default)s")
    tradeoff.add_argument("--attack", help="default: pgd20, or the protocol's own PGD if it sets eval.pgd_step")
    add_protocol_flags(tradeoff, "default: digits")
    tradeoff.add_argument("--seeds", metavar="0,1,2", help="default: the protocol's")
    add_data_flag(tradeoff)
    tradeoff.add_argument("--results", type=user_path, default="results", metavar="DIR", help="for the sweep's runs")
    tradeoff.add_argument("--new-defaults", action="store_true", help="as in bench.run")
    tradeoff.add_argument("--launcher", choices=["auto", "local", "slurm"], default="auto")
    tradeoff.add_argument("--cluster", type=user_path, metavar="FILE", help="a SLURM profile")

    tightness = sub["tightness"]
    tightness.add_argument("--lambdas", type=positive_numbers, default="2,3,4,5", help="default: %(default)s")
    tightness.add_argument("--epochs", type=int_up_to(MAX_EPOCHS), default=30, metavar="N", help="default: 30")
    add_data_flag(tightness)
    for each in sub.values():
        each.add_argument("--out", type=user_path, metavar="DIR", help="default: results/analysis")
    return parser


def run_tradeoff(args: argparse.Namespace, out: Path) -> int:
    """Launch an ordinary sweep over beta, wait for it, and write the analysis. Return 1 if a run failed, or else 0."""
    from bench.launch.launcher import Options, choose_launcher, launch
    from bench.planning.new_runs import check_command
    from bench.planning.plan_warnings import print_plan_warnings
    from bench.planning.planner import make_plan, with_data
    from bench.planning.protocol import load_protocol
    from bench.records.columns import pgd_budget
    from bench.tools.analysis.tradeoff import tradeoff

    launcher, profile = choose_launcher(args.launcher, args.cluster, None)
    protocol = args.protocol or "digits"
    scoring = load_protocol(protocol, args.set).settings.eval
    # A step that was chosen for 40 steps is too short for 20.
    own = [name for name in scoring.attacks if scoring.pgd_step and pgd_budget(name)]
    attack = args.attack or (own[-1] if own else "pgd20")
    assignments = [*args.set, f"eval.attacks={attack}"]
    if args.seeds:
        assignments.append(f"seeds={args.seeds}")
    where = {"plugins": args.plugin, "data": args.data, "results": args.results}
    sweeps = [f"methods.trades.beta={args.betas}"]
    plan = with_data(partial(make_plan, protocol, "trades", assignments=assignments, sweeps=sweeps, **where))
    check_command([plan], parser().prog, new_defaults=args.new_defaults)
    print_plan_warnings(plan)
    failures = launch([plan], Options(launcher, profile, wait=True, show=False))
    tradeoff(plan, out)
    return 1 if failures else 0


def run_on_models(args: argparse.Namespace, out: Path) -> None:
    """Load the named checkpoints, and write one of the analyses that run them."""
    from bench.evaluation.external.named_model import ModelOptions, load_named_models
    from bench.tools.analysis import comparison, examples, landscape, masking, transfer
    from bench.tools.analysis.inputs import at_scored_checkpoint

    names = [*args.names, *getattr(args, "source", [])]
    if args.analysis in ("masking", "examples"):
        names = [at_scored_checkpoint(name) for name in names]
    models, setup = load_named_models(names, ModelOptions.model_validate(vars(args)))
    if args.analysis in ("landscape", "sparsity") and setup.threat.norm != "linf":
        raise BadInput(f"{args.analysis} is defined for L-infinity only: add --norm linf")
    if args.analysis == "masking":
        masking.masking(models, len(args.names), setup, args.size, out)
    elif args.analysis == "examples":
        examples.examples(models, setup, args.attack, args.size, out)
    elif args.analysis == "landscape":
        landscape.landscape(models, setup, args.image, out)
    elif args.analysis == "transfer":
        transfer.transfer(models, setup, args.size, args.steps, out)
    else:
        comparison.compare(args.analysis, models, setup, args.size, out)


def main() -> int:
    args = parser().parse_args()
    results = getattr(args, "results", user_path("results"))  # only tradeoff has --results
    out = args.out or results / "analysis"
    if any(path.is_file() for path in (out, *out.parents)):
        raise BadInput(f"{out} is not a folder: choose another --out")
    if args.analysis == "tradeoff":
        return run_tradeoff(args, out)
    if args.analysis == "tightness":
        from bench.data.sources import DataSource
        from bench.tools.analysis.tightness import tightness

        source = DataSource.find("mnist", args.data)
        source.fetch()
        tightness(source.load(), args.lambdas, args.epochs, out)
    elif args.analysis == "classes":
        from bench.tools.analysis.classes import classes

        classes(args.folders, args.leaderboard, args.attack, args.data, out)
    elif args.analysis == "qub":
        from bench.tools.analysis.qub import qub

        qub(args.folder, args.leaderboard, args.attack, out)
    else:
        run_on_models(args, out)
    return 0


if __name__ == "__main__":
    exit_with(main)
