"""Print how margin and aa-audited differ from AA, image by image. Usage: python table.py RESULTS"""

import sys
from pathlib import Path

from bench.records.scores import Score


def compared(ours: Score, theirs: Score) -> str:
    """Return the images that only AA breaks, those that only `ours` breaks, and its share of AA's passes."""
    pairs = list(zip(ours.robust, theirs.robust, strict=True))
    assert ours.passes and theirs.passes
    return f"{pairs.count(('1', '0'))} | {pairs.count(('0', '1'))} | {ours.passes / theirs.passes:.1%}"


print("| Model | Images | AA | Masked | Missed | More | Passes | Audit | Missed | More | Passes |")
print("| :-- | --: | --: | :-- | --: | --: | --: | :-- | --: | --: | --: |")
for model in sorted(Path(sys.argv[1]).iterdir()):
    scores = {score.measurement.name: score for score in map(Score.read, model.glob("**/scores/*.json")) if score}
    if "aa" in scores:
        full, margin, audited = scores["aa"], scores["margin"], scores["aa-audited"]
        print(
            f"| {model.name} | {len(full.robust):,} | {full.accuracy:.1f} | {'Yes' if margin.is_masked else 'No'} | "
            f"{compared(margin, full)} | {'Full AA' if audited.is_full_aa else 'Sampled'} | {compared(audited, full)} |"
        )
