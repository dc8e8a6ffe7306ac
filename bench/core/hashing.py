"""Hashes that stay the same across machines and releases."""

import ast
import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any


def short_hash(value: Any, length: int = 10) -> str:
    """Return the first `length` hexadecimal digits of a hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def extended_digest(main: str, rest: Any) -> str:
    """Return the hash `main` extended by whatever else the code needs, or unchanged if `rest` is empty."""
    return short_hash([main, rest]) if rest else main


def code_digest(*files: Path) -> str:
    """Return a hash of Python files that ignores comments, docstrings and layout."""
    return syntax_digest(*(_syntax_of_source(file.read_bytes()) for file in files))


def syntax_digest(*syntaxes: str) -> str:
    """Return the `code_digest` of files from the `syntax_of` each. It is the `short_hash` of a list of them."""
    return hashlib.sha256(f"[{', '.join(syntaxes)}]".encode()).hexdigest()[:10]


def syntax_of(module: ast.Module) -> str:
    """Return a parsed file as JSON, without its docstrings."""
    return json.dumps(_structure(module), sort_keys=True)


@cache  # by content, so an edit is never missed
def _syntax_of_source(source: bytes) -> str:
    return syntax_of(ast.parse(source))


def _structure(node: Any) -> Any:
    # Not ast.dump, whose text changes with the empty fields that each Python version adds.
    if isinstance(node, list):
        return [_structure(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.AST):
        fields = {name: _structure(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]
    return ascii(node)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
