"""The hash of a method's code, which tells whether a stored run was trained by today's method."""

import ast
import sys
from pathlib import Path

from bench.common.errors import BadInput
from bench.common.hashing import syntax_digest
from methods import Method

# An edit to a packaged file that changes no result is listed here: the file's hash today, and the text in earlier/
# that is hashed in its place. The text is kept, and not only its hash, since users' subclasses are hashed with it.
SAME_RESULTS_AS = {
    "f5e65993b8": "elle_a-1a09571.txt",
}
# Packaged methods that 1a09571 did not have. A user's plug-in may have the same name, and stored runs under it.
LATER_BUILT_INS: set[str] = set()


_hashes: dict[type, str] = {}


def code_hash(method: type) -> str:
    """Return a hash of the files that define `method` and its ancestors, as they were when it was first asked for."""
    if method not in _hashes:
        ancestors = [cls for cls in method.__mro__ if cls not in (Method, object)]
        files = dict.fromkeys(map(file_of, ancestors))
        _hashes[method] = syntax_digest(*map(_as_hashed, files))
    return _hashes[method]


def file_of(cls: type) -> Path:
    """Return the file in which a class is defined."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file is None:
        raise BadInput(f"{cls.__name__} is not defined in a file, so no worker could load it: move it to one")
    return Path(file).resolve()


def _as_hashed(file: Path) -> ast.Module:
    module = ast.parse(file.read_bytes())
    # Allowing graphs changes how a method runs, not what it computes.
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("register"):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg != "graphs"]
    if earlier := SAME_RESULTS_AS.get(syntax_digest(module)):
        return ast.parse((Path(__file__).parent / "earlier" / earlier).read_bytes())
    return module
