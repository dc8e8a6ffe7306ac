"""fatbench: a benchmark of fast adversarial training, with and without the QUB loss."""

from importlib import import_module

COMMANDS = ("doctor", "run", "status", "report", "paper", "evaluate", "analyze", "speed")

if __name__ == "__main__":
    print(f"{__doc__}\n")
    for command in COMMANDS:
        print(f"  python -m bench.{command:9} {str(import_module(f'bench.{command}').__doc__).partition('. ')[0]}")
    print("\nEach takes --help.")
