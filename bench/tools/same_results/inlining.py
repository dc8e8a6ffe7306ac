"""Rewriting a method's syntax so that two versions are equal if one only turned a constant into a setting."""

import ast
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef


def with_settings_inlined(trees: Sequence[ast.Module], settings: Mapping[str, Any]) -> list[ast.Module]:
    """Replace each setting that the code never assigns by its value, in place. Line numbers stay as they are."""
    assigned = {node.attr for node in _walk(trees) if isinstance(node, ast.Attribute) and _is_stored(node)}
    inliner = _Inliner({key: value for key, value in settings.items() if key not in assigned})
    return [inliner.visit(tree) for tree in trees]


def normal_form(trees: Sequence[ast.Module], classes: Collection[str]) -> list[list[str]]:
    """Return the syntax of all that can bear on the results of `classes`. The trees have their settings inlined.

    Named constants are inlined too. Logging, checks that only raise, branches that a constant switches off and
    definitions that nothing refers to are left out. The trees are changed.
    """
    simplifier = _Simplifier(_named_constants(trees))
    modules = [simplifier.visit(tree).body for tree in trees]
    used = _used([statement for module in modules for statement in module], classes)
    return sorted(filter(None, ([text for each in module for text in _dumped(each, used)] for module in modules)))


def is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def value_of(constant: ast.AST) -> Any:
    """Return the value of an expression that has no name in it, or None if it has none."""
    with suppress(Exception):
        return eval(ast.unparse(constant), {})
    return None


def constant_truth(condition: ast.AST) -> bool | None:
    """Return whether a condition holds, if the constants in it decide that."""
    if isinstance(condition, ast.BoolOp):
        decisive = isinstance(condition.op, ast.Or)
        if decisive in map(constant_truth, condition.values):
            return decisive
    return bool(value_of(condition)) if _is_constant(condition) else None


def _is_constant(node: ast.AST) -> bool:
    return not any(isinstance(each, ast.Name | ast.Call) for each in ast.walk(node))


def _is_stored(node: ast.Name | ast.Attribute) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _walk(trees: Sequence[ast.AST]) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def _named_constants(trees: Sequence[ast.Module]) -> dict[str, Any]:
    """Return each name that is bound once, to a value that cannot change, and is read only as NAME or `self.NAME`."""
    values = {}
    bindings: Counter[str] = Counter()
    for node in _walk(trees):
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if all(isinstance(part, ast.Constant | ast.Tuple | ast.Load) for part in ast.walk(value)):
                    values[name] = value_of(value)
            case ast.Name(name) if _is_stored(node):
                bindings[name] += 1
            case ast.Attribute(owner, name) if _is_stored(node) or ast.unparse(owner) != "self":
                bindings[name] += 1
            case ast.arg(name) | ast.FunctionDef(name) | ast.alias(name, str()) | ast.Constant(str(name)):
                bindings[name] += 1
    return {name: value for name, value in values.items() if bindings[name] == 1}


def _defined(statement: ast.stmt) -> set[str]:
    """Return the names that a statement defines, if that is all it does."""
    match statement:
        case ast.FunctionDef(name, decorator_list=[]) | ast.ClassDef(name, decorator_list=[]):
            return {name}
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return {name}
    return set()


def _used(statements: Sequence[ast.stmt], classes: Collection[str]) -> set[str]:
    """Return the names that these classes refer to, and the statements that define nothing, however indirectly."""
    used = {"*", *classes}
    while True:
        nodes = list(_walk([each for each in statements if not _defined(each) or _defined(each) & used]))
        found = {node.id for node in nodes if isinstance(node, ast.Name)}
        found |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        found |= {node.name for node in nodes if isinstance(node, ast.alias) and node.asname in used}
        if found <= used:
            return used
        used |= found


def _dumped(statement: ast.stmt, used: set[str]) -> list[str]:
    """Return the syntax of a statement at the top of a module, less the names that are not used."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        names = [each for each in statement.names if (each.asname or each.name.partition(".")[0]) in used]
        return [f"{getattr(statement, 'module', '')} {ast.dump(each)}" for each in names]
    return [ast.dump(statement)] if _defined(statement) <= used else []


class _Inliner(ast.NodeTransformer):
    """Replaces `self.SETTING` by its value, works out arithmetic on numbers, and drops what never runs in an update."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if ast.unparse(node.value) != "self" or node.attr not in self._values:
            return self.generic_visit(node)
        return self._literal(node.attr)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return ast.Constant(float(value_of(node))) if is_number(node) else node

    def visit_BinOp(self, node: ast.BinOp | ast.UnaryOp) -> Any:
        self.generic_visit(node)
        return ast.Constant(value_of(node)) if _is_constant(node) and isinstance(value_of(node), float) else node

    visit_UnaryOp = visit_BinOp

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)  # a docstring

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.generic_visit(node) if node.value else None

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        node.decorator_list = [each for each in node.decorator_list if "register(" not in ast.unparse(each)]
        defaults = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        unused = [each for each in defaults if ast.unparse(each.target) in self._values]
        node.body = [each for each in node.body if each not in unused]
        return self.generic_visit(node)

    def _literal(self, name: str) -> Any:
        value = self._values[name]
        return self.visit(ast.parse(repr(tuple(value) if isinstance(value, list) else value), mode="eval").body)


class _Simplifier(_Inliner):
    """Replaces named constants by their values, and drops the statements that cannot change a result."""

    def visit_Name(self, node: ast.Name) -> Any:
        return self._literal(node.id) if node.id in self._values else node

    def visit_Assign(self, node: ast.Assign) -> Any:
        return None if _defined(node) & self._values.keys() else self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return None if _defined(node) & self._values.keys() else self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if ast.unparse(node).startswith("step.log(") else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> Any:
        return None

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        if (holds := constant_truth(node.test)) is not None:
            return node.body if holds else node.orelse
        only_raises = all(isinstance(statement, ast.Raise) for statement in node.body)
        return None if only_raises and not node.orelse else node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        self.generic_visit(node)
        return {True: node.body, False: node.orelse, None: node}[constant_truth(node.test)]
