"""Finding edits that two miniatures can agree on although real runs would not, such as a bound that neither reached.

Both versions are read with each setting replaced by its value, so a constant that became a setting is no edit.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from bench.plugins.sources import UserCode
from bench.tools.same_results.miniature import Miniature

Function = ast.FunctionDef | ast.AsyncFunctionDef
# A miniature takes every value of these that its run does.
EXACT = ("step.epoch", "step.epochs", "step.eps")
MAX_LISTED = 4


class TracedCode:
    """One version's syntax, divided into what its miniature ran and what it did not."""

    def __init__(self, source: UserCode, miniature: Miniature) -> None:
        trees = {name: module.tree for name, module in source.modules.items()}
        nodes = [node for tree in trees.values() for node in ast.walk(tree)]
        assigned = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
        inliner = _Inliner({key: value for key, value in miniature.settings.items() if key not in assigned})
        self.numbers: Counter[float] = Counter()  # outside the functions that were never called
        self._uncalled: dict[str, list[ast.AST]] = defaultdict(list)
        self._skipped: list[tuple[str, list[ast.AST]]] = []
        for name, tree in trees.items():
            self._read(inliner.visit(tree), miniature.lines.get(name, set()), source.modules[name].file.name)

    def skipped(self) -> dict[str, str]:
        """Return the location of each branch that only a real run might take, by its syntax and that of its calls."""
        return {" ".join(map(ast.dump, self._with_calls(nodes))): where for where, nodes in self._skipped}

    def _read(self, node: ast.AST, lines: set[int], file: str) -> None:
        if isinstance(node, Function):
            if not any(_ran(statement, lines) for statement in node.body):
                self._uncalled[node.name].append(node)
                return
            for conditions, rest in _not_run(node.body, [], lines):
                if not (isinstance(rest[-1], ast.Raise) or (conditions and all(map(_is_fixed, conditions)))):
                    self._skipped.append((f"line {rest[0].lineno} of {file}", [*conditions, *rest]))
        if _is_number(node):
            self.numbers[_value(node)] += 1
        for child in ast.iter_child_nodes(node):
            self._read(child, lines, file)

    def _with_calls(self, nodes: list[ast.AST]) -> list[ast.AST]:
        found = list(nodes)
        for outer in found:
            for node in ast.walk(outer):
                name = getattr(node, "attr", None) or getattr(node, "id", "")
                found += [function for function in self._uncalled.get(name, ()) if function not in found]
        return found


def blind_spot(old: TracedCode, new: TracedCode) -> str | None:
    """Return why the agreement of the two miniatures does not cover the edit, if it does not."""
    for version, own, other in (("new", new, old), ("old", old, new)):
        unchanged = other.skipped()
        for syntax, where in own.skipped().items():
            if syntax not in unchanged:
                return f"the edit concerns {where} in the {version} code, which the miniature never reached"
    lost = old.numbers - new.numbers
    gained = new.numbers - old.numbers
    if lost and gained:
        return (
            f"the old code has {_listed(lost)} and the new code {_listed(gained)}, and a bound or a period can matter "
            "in a real run though it did not in the miniature"
        )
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


def _ran(statement: ast.stmt, lines: set[int]) -> bool:
    return not lines.isdisjoint(range(statement.lineno, (statement.end_lineno or statement.lineno) + 1))


def _is_fixed(node: ast.AST) -> bool:
    """Return whether the settings and the epoch decide a condition, so that a run goes the way its miniature did."""
    if isinstance(node, ast.BoolOp):
        decisive = isinstance(node.op, ast.Or)
        if any(bool(_value(operand)) == decisive for operand in node.values if _is_constant(operand)):
            return True
    if isinstance(node, ast.Name | ast.Attribute):
        return ast.unparse(node) in (*EXACT, "range")
    return all(map(_is_fixed, ast.iter_child_nodes(node)))


def _is_constant(node: ast.AST) -> bool:
    return not any(isinstance(each, ast.Name | ast.Call) for each in ast.walk(node))


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def _value(constant: ast.AST) -> Any:
    """Return the value of an expression that has no name in it, or None if it has none."""
    with suppress(Exception):
        return eval(ast.unparse(constant), {})
    return None


class _Inliner(ast.NodeTransformer):
    """Replaces `self.SETTING` by its value, works out arithmetic on numbers, and drops what never runs in an update."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if ast.unparse(node.value) != "self" or node.attr not in self._settings:
            return self.generic_visit(node)
        value = self._settings[node.attr]
        return self.visit(ast.parse(repr(tuple(value) if isinstance(value, list) else value), mode="eval").body)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return ast.Constant(float(_value(node))) if _is_number(node) else node

    def visit_BinOp(self, node: ast.BinOp | ast.UnaryOp) -> Any:
        self.generic_visit(node)
        return ast.Constant(_value(node)) if _is_constant(node) and isinstance(_value(node), float) else node

    visit_UnaryOp = visit_BinOp

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)  # a docstring

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.generic_visit(node) if node.value else None

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        node.decorator_list = [each for each in node.decorator_list if "register(" not in ast.unparse(each)]
        defaults = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        unused = [each for each in defaults if ast.unparse(each.target) in self._settings]
        node.body = [each for each in node.body if each not in unused]
        return self.generic_visit(node)
