"""The flags that say how to read a model, shared by `evaluate` and `analyze`."""

import argparse

from bench.core.cli import add_data, user_path

MODEL_HELP = "a run's folder, a file of weights, or robustbench:NAME"


def add_subject_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `load_subject` reads."""
    parser.add_argument("--checkpoint", dest="which", choices=["best", "last"], help="of a run; default: best")
    parser.add_argument(
        "--model", metavar="NAME|timm:NAME|FILE.py:FACTORY", help="for a file of weights; default: resnet18"
    )
    parser.add_argument("--weights", metavar="NAME", help="which copy, if the file holds several")
    parser.add_argument("--mean", metavar="R,G,B", help="if the weights were trained on standardised images")
    parser.add_argument("--std", metavar="R,G,B")
    parser.add_argument("--dataset", metavar="NAME|PATH", help="default: the run's, else cifar10")
    parser.add_argument("--resize", type=int, metavar="224", help="as data.resize, for a folder; default: the run's")
    add_data(parser)
    parser.add_argument("--norm", type=str.lower, choices=["linf", "l2"], help="default: the run's, else linf")
    parser.add_argument("--eps", metavar="8/255", help="default: the run's, else the usual one for the data set")
    parser.add_argument("--model-dir", type=user_path, default="models", metavar="DIR", help="RobustBench's cache")
