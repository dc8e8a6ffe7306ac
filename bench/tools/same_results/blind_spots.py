"""Finding edits that two miniatures can agree on although real runs would not, such as a bound that neither reached.

Both versions are read with each setting replaced by its value, so a constant that became a setting is no edit.
"""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator

from bench.plugins.sources import UserCode
from bench.tools.same_results.inlining import (
    Function,
    constant_truth,
    is_number,
    normal_form,
    value_of,
    with_settings_inlined,
)
from bench.tools.same_results.miniature import Arc, Miniature

# A miniature takes every value of these that its run does.
EXACT = ("step.epoch", "step.epochs", "step.eps")
MAX_LISTED = 4


class TracedCode:
    """One version's syntax, and the branches in it that only a real run might take."""

    def __init__(self, source: UserCode, miniature: Miniature) -> None:
        trees = with_settings_inlined([module.tree for module in source.modules.values()], miniature.settings)
        self.numbers: Counter[float] = Counter()  # outside the functions that were never called
        self.untaken: list[str] = []  # where each such branch is
        for (name, module), tree in zip(source.modules.items(), trees, strict=True):
            arcs = miniature.arcs.get(name, set())
            self._read(tree, {line for _, line in arcs}, arcs, module.file.name)
        self.syntax = normal_form(trees, miniature.classes)

    def _read(self, node: ast.AST, lines: set[int], arcs: set[Arc], file: str) -> None:
        if isinstance(node, Function):
            if not any(_ran(statement, lines) for statement in node.body):
                return
            for conditions, rest in _not_run(node.body, [], lines):
                if not (isinstance(rest[-1], ast.Raise) or (conditions and all(map(_is_fixed, conditions)))):
                    self.untaken.append(f"line {rest[0].lineno} of {file}")
        if isinstance(node, ast.If | ast.IfExp) and _ran(node, lines) and _hides_a_side(node, arcs):
            self.untaken.append(f"one side of the condition in line {node.lineno} of {file}")
        if is_number(node):
            self.numbers[value_of(node)] += 1
        for child in ast.iter_child_nodes(node):
            self._read(child, lines, arcs, file)


def blind_spot(old: TracedCode, new: TracedCode) -> str | None:
    """Return why the agreement of the two miniatures does not cover the edit, if it does not.

    A value that only decides an untaken branch leaves no trace in a miniature, and any of the code may feed it. So with
    such a branch, the two versions must have the same syntax throughout.
    """
    lost = old.numbers - new.numbers
    gained = new.numbers - old.numbers
    if lost and gained:
        return (
            f"the old code has {_listed(lost)} and the new code {_listed(gained)}, and a bound or a period can matter "
            "in a real run though it did not in the miniature"
        )
    for version, code in (("new", new), ("old", old)):
        if code.untaken and old.syntax != new.syntax:
            return f"the edit may bear on {code.untaken[0]} in the {version} code, which the miniature never reached"
    return None


def _listed(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:g}" for number in sorted(numbers)[:MAX_LISTED])


def _not_run(
    block: list[ast.stmt], conditions: list[ast.expr], lines: set[int]
) -> Iterator[tuple[list[ast.expr], list[ast.stmt]]]:
    """Yield the rest of each block from its first statement that never ran, after the conditions that led past it."""
    block = [statement for statement in block if not isinstance(statement, ast.Global | ast.Nonlocal)]
    for index, statement in enumerate(block):
        if not _ran(statement, lines):
            yield conditions, block[index:]
            return
        if not isinstance(statement, Function):
            for inner in _blocks(statement):
                yield from _not_run(inner, _conditions([statement]), lines)
        conditions = _conditions(ast.walk(statement))  # of an early return


def _blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
    return own + [clause.body for clause in clauses]


def _conditions(nodes: Iterable[ast.AST]) -> list[ast.expr]:
    """Return what decides whether the blocks of these statements run."""
    fields = {ast.If: "test", ast.While: "test", ast.For: "iter", ast.Match: "subject"}
    return [getattr(node, fields[type(node)]) for node in nodes if type(node) in fields]


def _lines_of(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _ran(node: ast.stmt | ast.expr, lines: set[int]) -> bool:
    return not lines.isdisjoint(_lines_of(node))


def _hides_a_side(branch: ast.If | ast.IfExp, arcs: set[Arc]) -> bool:
    """Return whether a side that has no line of its own may never have been taken, although a real run might."""
    if _is_fixed(branch.test):
        return False
    if isinstance(branch, ast.IfExp):
        return True
    if not branch.body or isinstance(branch.body[-1], ast.Raise):
        return False
    condition = range(branch.lineno, branch.body[0].lineno)  # empty if the body is on the same line
    was_false = any(start in condition and end not in _lines_of(branch) for start, end in arcs)
    return not (condition and (branch.orelse or was_false))


def _is_fixed(node: ast.AST) -> bool:
    """Return whether the settings and the epoch decide a condition, so that a run goes the way its miniature did."""
    if isinstance(node, ast.BoolOp) and constant_truth(node) is not None:
        return True
    if isinstance(node, ast.Name | ast.Attribute):
        return ast.unparse(node) in (*EXACT, "range")
    return all(map(_is_fixed, ast.iter_child_nodes(node)))
