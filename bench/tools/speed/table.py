"""The speed report, as a table."""

from typing import Any

from bench.core.formatting import count
from bench.reporting.render.table import Cell, Table


def as_table(report: dict[str, Any]) -> Table:
    """Return the table for a report from `suite.compare` or `suite.fair_times`."""
    ceilings = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in report["matmul_flops"].items())
    machine = f"{report['device']}, {count(report['threads'], 'thread')}, torch {report['torch']}."
    caption = [
        f"{machine} Matrix products: {ceilings}." if ceilings else machine,
        f"{report['model']} on {report['data']}. Seconds are for a training step at batch {report['batch_size']}"
        + (_about_attacks(report) if "eps" in report else "."),
        f"Medians of {count(report['rounds'], 'interleaved round')}, after warm-up.",
    ]
    if any(line["precision"] == "tf32" for line in report["results"]):
        caption.append("The baselines keep cuDNN's default, TF32 convolutions. Our fp32 is strict.")
    header = ["Work", "Code", "Seconds", "Range", "Speed-up", "Over base", "GFLOP/s", "Of ceiling", "Survivors"]
    table = Table("Speed", header, caption)
    for line in report["results"]:
        rate = line["flops"]
        texts = [
            line["work"],
            line["code"],
            f"{line['median']:.4g}",
            f"{min(line['seconds']):.3g} to {max(line['seconds']):.3g}",
            f"{line['speedup']:.2f}x" if line["speedup"] else "-",
            f"{line['over_base']:.2f}x" if line["over_base"] else "-",
            f"{rate / 1e9:,.0f}" if rate else "-",
            f"{rate / report['matmul_flops'][line['precision']]:.0%}" if rate else "-",
            "-" if line["survivors"] is None else str(line["survivors"]),
        ]
        table.rows.append([Cell(text) for text in texts])
    return table


def _about_attacks(report: dict[str, Any]) -> str:
    model = "a naturally trained" if report["trained"] else "an untrained"
    return f", or an attack on {report['attacked_images']} images, at eps {255 * report['eps']:g}/255 on {model} model."
