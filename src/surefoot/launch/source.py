"""Reading a program, without running it, for what would make a warm start differ from Python's."""

import ast
import contextlib
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from surefoot.launch.program import Program

_WRITERS = ("putenv", "unsetenv", "load_dotenv")
_MAPPING_WRITERS = ("setdefault", "update", "pop")
# Python reads these when the first optimizer is made. The fork server has read them already.
_READ_BY_DYNAMO = ("TORCHDYNAMO", "TORCHINDUCTOR", "TORCH_COMPILE")


def why_cold(program: Program) -> str | None:
    """Where the program sets the environment for a library that it imports later, if it does.

    Libraries read variables such as OMP_NUM_THREADS and HF_HOME once, as they are imported.
    """
    if program.is_surefoot:
        return None
    home = _Home(program)
    files = (
        home.files(f"{program.target}.__main__") if program.is_module else [Path(program.target)]
    )
    imported: set[str] = set()
    seen: set[Path] = set()
    change = None
    for file, node, in_function in (each for f in files for each in _in_order(f, home, seen)):
        # A function that is defined before torch is imported may also be called before that.
        if _changes_environment(node) and not (in_function and "torch" in imported):
            change = change or f"line {node.lineno} of {file} sets the environment"  # type: ignore[attr-defined]
            if any(prefix in ast.unparse(node) for prefix in _READ_BY_DYNAMO):
                return f"{change} for torch's compiler"
        for name in _imports(node):
            library = name.partition(".")[0]
            if not library or library in sys.stdlib_module_names or home.files(name):
                continue
            if change and library not in imported and (library != "surefoot" or not imported):
                return f"{change} before {library} is imported"
            imported.add(library)
    return None


class _Home:
    """Where the program's own modules are: beside it, and in the package that -m names."""

    def __init__(self, program: Program) -> None:
        self._folder = self._package_root = Path(program.home)
        self._package = program.target.partition(".")[0] if program.is_module else ""
        if self._package and not _own_files(self._folder, program.target):
            with contextlib.suppress(ImportError, ValueError):
                if spec := find_spec(self._package):  # which runs nothing, as the name has no dot
                    places = [*(spec.submodule_search_locations or ()), spec.origin or ""]
                    self._package_root = Path(places[0]).parent

    def files(self, name: str) -> list[Path]:
        in_package = name.partition(".")[0] == self._package
        return _own_files(self._package_root if in_package else self._folder, name)


def _in_order(file: Path, home: _Home, seen: set[Path]) -> Iterator[tuple[Path, ast.AST, bool]]:
    """The nodes of a file, with those of the program's own modules where they are imported."""

    def walk(node: ast.AST, in_function: bool) -> Iterator[tuple[Path, ast.AST, bool]]:
        yield file, node, in_function
        for name in _imports(node):
            dots = len(name) - len(name.lstrip("."))
            package = file.absolute().joinpath(*[".."] * dots)
            for own in _own_files(package.resolve(), name[dots:]) if dots else home.files(name):
                yield from ((f, n, i or in_function) for f, n, i in _in_order(own, home, seen))
        for child in ast.iter_child_nodes(node):
            yield from walk(child, in_function or isinstance(node, ast.FunctionDef))

    if file.resolve() not in seen:
        seen.add(file.resolve())
        # Whatever is wrong with the file, Python will say when it runs.
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
            yield from walk(ast.parse(file.read_bytes()), False)


def _imports(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        package = "." * node.level + (f"{node.module}." if node.module else "")
        return [package + alias.name for alias in node.names]
    return []


def _own_files(root: Path, name: str) -> list[Path]:
    """The files under `root` that importing a name would run."""
    parts = name.split(".")
    stems = [root.joinpath(*parts[: count + 1]) for count in range(len(parts))]
    files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
    return [file for file in files if file.is_file()]


def _changes_environment(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return _last_name(node.value) == "environ" and not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.AugAssign):
        return _last_name(node.target) == "environ"
    if not isinstance(node, ast.Call):
        return False
    if isinstance(node.func, ast.Attribute) and node.func.attr in _MAPPING_WRITERS:
        return _last_name(node.func.value) == "environ"
    return _last_name(node.func) in _WRITERS


def _last_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)
