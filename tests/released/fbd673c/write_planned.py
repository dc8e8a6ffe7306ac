"""Writes planned.json: the specs that the release plans for launches whose data it does not need to read."""

import json
import shlex
from pathlib import Path

from bench.plan.planner import make_plan

from bench.run import parser

LAUNCHES = (
    "--protocol cifar10 --grid table1 --seeds 0",
    "--protocol cifar10 --grid n-fgsm --seeds 0 --set select.split=val --set select.size=1000",
    "--protocol cifar100 --grid fgsm-uap,zerograd --seeds 0",
    "--protocol cifar10-eps16 --grid fgsm-ga,free-at,atas,fgsm-pgi+qub-static --seeds 0",
    "--protocol cifar10-l2 --grid pgd-at,trades --seeds 0",
    "--protocol cifar10-small --grid n-fgsm --set data.name=mnist",
    "--protocol fastat --grid fgsm-rs,nuat,fgsm-ckpt,fgsm-uap --seeds 0",
    "--protocol mnist --grid fgsm-rs,trades,gat",
    "--protocol digits --grid nuat,fgsm-rs+qub-static,n-fgsm,gat@weight=3",
)


def planned(launch):
    args = parser().parse_args(shlex.split(launch))
    plan = make_plan(
        args.protocol, args.grid, assignments=[*args.set, *([f"seeds={args.seeds}"] if args.seeds else [])]
    )
    return {
        plan.folder(spec).path.relative_to(plan.table.parent).as_posix(): json.loads(spec.text()) for spec in plan.specs
    }


lines = [f"{json.dumps(launch)}: {json.dumps(planned(launch))}" for launch in LAUNCHES]
Path(__file__).with_name("planned.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
