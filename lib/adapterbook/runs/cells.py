"""Studies and methods that are written in a notebook, as text for workers to run.

A function travels with the imports, functions, classes and constants that it uses, and with
nothing else of its notebook. A hash of that code is part of a record's key, so editing the cell
gives a new result. Comments, docstrings and layout are left out of the hash.

``book/studies.csv`` says where each of the book's own studies is written. It also has the hash of
the code behind the published records that have no hash in their key.
"""

import ast
import csv
import importlib
import inspect
import json
import linecache
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from adapterbook.data.task import short_hash
from adapterbook.errors import InputError, unknown
from adapterbook.runs.files import read_text
from adapterbook.runs.places import books

_BESIDE = "adapterbook.notebooks"
_INSTALLED = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]


@dataclass(frozen=True)
class Code:
    """The source of a module, and its hash."""

    source: str
    hash: str
    #: The file of each of the author's own modules that it imports, each after its own imports.
    modules: dict[str, str]
    #: A hash of those files alone. The other hash covers them too.
    modules_hash: str

    def check(self) -> None:
        """Refuse to go on if the hash no longer stands for what would run."""
        if _hash(_parsed(self.modules)) != self.modules_hash:
            raise InputError(
                f"One of {', '.join(self.modules.values())} has changed since the code that "
                "imports it was read. Run the cell with the study or the registration again."
            )

    def run(self) -> ModuleType:
        """Execute the source as a new module, with the author's modules as they now are."""
        self.check()
        for name, path in self.modules.items():
            root = str(Path(path).parents[name.count(".") + path.endswith("__init__.py")])
            if not name.startswith(_BESIDE) and root not in sys.path:
                sys.path.append(root)
            if _loaded.get(name) != self.modules_hash and name in sys.modules:
                importlib.reload(sys.modules[name])
            _loaded[name] = self.modules_hash
        module = sys.modules[f"cell_{self.hash}"] = ModuleType(f"cell_{self.hash}")
        label = f"<cell {self.hash}>"
        linecache.cache[label] = (0, None, self.source.splitlines(True), label)  # for tracebacks
        exec(compile(self.source, label, "exec"), vars(module))
        return module


#: All the code that this process has met, by hash.
known: dict[str, Code] = {}
_loaded: dict[str, str] = {}


def of_function(function: Callable[..., Any]) -> Code:
    """Return the code of a function that a notebook or a script has defined."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        raise InputError(f"A study is a name or a function, unlike {function!r}.")
    namespace = {**inner.__globals__, inner.__name__: function}
    return _extract(_definition(inner), _program(namespace, inner.__code__.co_filename), namespace)


def of_call(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    namespace: Mapping[str, Any],
    file: str,
) -> Code:
    """Return code that repeats a notebook's call, whose arguments are plain values or classes."""
    bindings, written = _program(namespace, file), []
    for name, value in sorted(arguments.items()):
        if not isinstance(value, type):
            if _written(value) is None:
                raise InputError(
                    f"{name} must be a class, or plain numbers, texts, lists or dicts."
                )
        elif value.__module__ != namespace["__name__"]:
            bindings |= _bindings([f"from {value.__module__} import {value.__name__}"], None)
        elif not isinstance(bindings.get(value.__name__), ast.ClassDef):
            raise InputError(f"Define {value.__name__} at the top level of a cell or a file.")
        written.append(f"{name}={value.__name__ if isinstance(value, type) else repr(value)}")
    bindings |= _bindings([f"from {function.__module__} import {function.__name__} as _call"], None)
    return _extract(ast.parse(f"_call({', '.join(written)})").body[0], bindings, namespace)


def _program(namespace: Mapping[str, Any], file: str) -> dict[str, ast.stmt]:
    """Read the cells that a kernel has run, or else a script's file."""
    if "_ih" not in namespace:
        linecache.checkcache(file)
        return _bindings(["".join(linecache.getlines(file))], namespace.get("__package__"))
    # Under nbval IPython keeps no history, but it still keeps each cell for its tracebacks.
    names = [name for name in linecache.cache if Path(name).parent == Path(file).parent]
    return _bindings([*("".join(linecache.getlines(n)) for n in names), *namespace["_ih"]], None)


class Entry(NamedTuple):
    """A row of ``book/studies.csv``."""

    file: Path
    #: The hash that a key without one stands for.
    recorded: str


def entries(kind: str) -> dict[str, Entry]:
    """List the book's studies, or its probes, by name."""
    found = {}
    for book in reversed(books()):
        if (index := book / "book" / "studies.csv").is_file():
            for row in csv.DictReader(read_text(index).splitlines(), restval=""):
                if row.get("kind") == kind:
                    found[row["name"]] = Entry(book / row["file"], row["recorded"])
    return found


def of_name(name: str, kind: str = "study") -> Code:
    """Return the code of one of the book's studies or probes, as its file now has it."""
    if name not in (listed := entries(kind)):
        raise unknown(kind, name, listed)
    file = listed[name].file
    try:
        if file.suffix == ".ipynb":
            cells = json.loads(read_text(file))["cells"]
            texts = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
            bindings = _bindings(texts, None)
        else:
            folder = file.parent.as_posix().rpartition("/notebooks")[2]
            bindings = _bindings([read_text(file)], _BESIDE + folder.replace("/", "."))
        root = bindings[name]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{file} should define the {kind} {name}. Restore it.") from None
    return _extract(root, bindings, None)


def in_key(name: str, code: Code, kind: str = "study") -> str | None:
    """Return what a study's key, or a probe's record, holds of its code."""
    entry = entries(kind).get(name)
    return None if entry and entry.recorded == code.hash else code.hash


def edited_probes(names: Iterable[str]) -> dict[str, str]:
    """Return the hash of each of some probes whose code is not the recorded one."""
    hashes = {name: in_key(name, of_name(name, "probe"), "probe") for name in names}
    return {name: value for name, value in hashes.items() if value}


def from_key(name: str, held: str | None) -> Code | None:
    """Return the code that a study's key stands for, if it can be found."""
    entry = entries("study").get(name)
    if entry and (held or entry.recorded) not in known:
        of_name(name)
    return known.get(held or (entry.recorded if entry else ""))


def _bindings(cells: Sequence[str], package: str | None) -> dict[str, ast.stmt]:
    """Map each name to the last statement that imports, defines or assigns it."""
    found: dict[str, ast.stmt] = {}
    for cell in cells:
        with suppress(SyntaxError):  # such a cell never ran
            for node in ast.parse(cell).body:
                found.update(_bound(node, package))
    return found


def _bound(node: ast.stmt, package: str | None) -> Iterator[tuple[str, ast.stmt]]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.ImportFrom) and inner.level:
            inner.module = resolve_name("." * inner.level + (inner.module or ""), package)
            inner.level = 0
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name, node
    elif isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.asname or alias.name.partition(".")[0], ast.Import([alias])
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, ast.ImportFrom(node.module, [alias], 0)
    elif isinstance(node, ast.Assign):
        for target in (inner for each in node.targets for inner in ast.walk(each)):
            if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                yield target.id, node


def _extract(
    root: ast.stmt, bindings: Mapping[str, ast.stmt], values: Mapping[str, Any] | None
) -> Code:
    """Gather ``root`` and what it uses. A running program's variables have their ``values``."""
    statements: list[ast.stmt] = []
    seen = {getattr(root, "name", ""), "__name__"}

    def add(node: ast.stmt) -> None:
        for name in sorted(_globals(symtable.symtable(ast.unparse(node), "cell", "exec"))):
            if name not in seen:
                seen.add(name)
                binding = bindings.get(name)
                if values and name in values:
                    binding = _as_it_is(name, values, binding)
                if binding:
                    add(binding)
        statements.append(node)

    add(root)
    if values:
        _check_definitions(statements, values)
    modules: dict[str, str] = {}
    _find_modules(statements, None, modules)
    imported = _parsed(modules)
    digest = _hash([*statements, *imported])
    source = "\n".join(map(ast.unparse, statements)) + "\n"
    known[digest] = Code(source, digest, modules, _hash(imported))
    return known[digest]


def _as_it_is(name: str, values: Mapping[str, Any], binding: ast.stmt | None) -> ast.stmt:
    """Return a statement that gives a name the value that it now has."""
    value = values[name]
    inner = inspect.unwrap(value) if callable(value) else None
    here = inspect.isfunction(inner) and inner.__module__ == values["__name__"]
    if here and getattr(inner, "__name__", "") == name:
        return _definition(inner)
    if (plain := _written(value)) is not None:
        return ast.parse(f"{name} = {plain}").body[0]
    if isinstance(binding, ast.Import | ast.ImportFrom | ast.ClassDef):
        return binding
    raise InputError(
        f"A worker cannot get the variable {name}, which is a {type(value).__name__}. It gets "
        "the imports, functions and classes at the top level of a cell, and variables that "
        "hold plain numbers, texts, lists or dicts. Build it inside the function."
    )


def _definition(function: Any) -> ast.stmt:
    """Return the statement that defined a function, with its decorators."""
    name = function.__name__
    if set(function.__code__.co_freevars) - {"__class__"} or not name.isidentifier():
        raise InputError(f"Write {name} with def, outside any other function.")
    with suppress(OSError, SyntaxError):
        for node in ast.parse(textwrap.dedent(inspect.getsource(function))).body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                return node
    raise InputError(
        f"Cannot read the source of {name}. Define it in a cell without a magic such as %%time, "
        "or in a file. If that file has been edited, reload it."
    )


def _check_definitions(statements: Sequence[ast.stmt], values: Mapping[str, Any]) -> None:
    """Refuse a function or a class that its source would not build as it now is."""
    built: dict[str, Any] = {"__name__": values["__name__"]}
    for node in statements:
        if not isinstance(node, ast.Expr):  # a call, such as a registration, defines nothing
            exec(ast.unparse(node), built)
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        live, new = (inspect.unwrap(each[node.name]) for each in (values, built))
        names = {"__defaults__", "__kwdefaults__", *(n for n in vars(new) if "__" not in n)}
        same = all(_written(getattr(live, n, 0)) == _written(getattr(new, n, 0)) for n in names)
        for inner in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(inner, ast.FunctionDef) and not inner.decorator_list:
                same &= _hash([inner]) == _hash([_definition(getattr(live, inner.name))])
        if not same:
            raise InputError(
                f"{node.name} is no longer what its source builds: a default, an attribute or a "
                "method has changed since. Make the change in its definition, and run that again."
            )


def _written(value: Any) -> str | None:
    """Return the source of a plain value, or ``None`` if it is not one."""
    if not isinstance(value, bool | int | float | str | tuple | list | dict | set | None):
        return None
    text = repr(value)
    if isinstance(value, set) and value:  # whose order differs between processes
        text = "{" + ", ".join(sorted(map(repr, value))) + "}"
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
    return text


def _parsed(modules: Mapping[str, str]) -> list[ast.AST]:
    return [ast.parse(read_text(Path(path)), path) for path in modules.values()]


def _hash(nodes: Sequence[ast.AST]) -> str:
    return short_hash([*_meaning(list(nodes))])


def _globals(scope: symtable.SymbolTable) -> set[str]:
    own = {s.get_name() for s in scope.get_symbols() if s.is_global() and s.is_referenced()}
    return own.union(*map(_globals, scope.get_children()))


def _find_modules(nodes: Iterable[ast.AST], package: str | None, found: dict[str, str]) -> None:
    """Add the author's own modules that some code imports, each after those that it imports."""
    for node in (inner for each in nodes for inner in ast.walk(each)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names = [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
        for name in names:
            if name not in found and (path := _own_file(name)):
                found[name] = str(path)
                inside = name if path.name == "__init__.py" else name.rpartition(".")[0]
                _find_modules(_parsed({name: str(path)}), inside, found)
                found[name] = found.pop(name)


def _own_file(name: str) -> Path | None:
    """Return a module's file, if it lies beside the book's notebooks or is one of the user's."""
    top = name.partition(".")[0]
    if name.startswith(f"{_BESIDE}."):
        roots, name = books(), name.removeprefix("adapterbook.")
    elif top in ("adapterbook", *sys.stdlib_module_names) or not (spec := find_spec(top)):
        return None
    else:
        root = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).parent
        installed = any(root.is_relative_to(folder) for folder in _INSTALLED)
        beside = root.resolve() in (Path.cwd(), Path(sys.argv[0]).resolve().parent)
        # A package elsewhere is a library, even if it is installed from a checkout.
        roots = [] if installed or (spec.submodule_search_locations and not beside) else [root]
    stems = (root.joinpath(*name.split(".")) for root in roots)
    files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return next((file for file in files if file.is_file()), None)


def _meaning(node: Any) -> Iterator[str]:
    """Spell out a syntax tree, in a way that does not depend on the version of Python."""
    if isinstance(node, list):
        for item in node:
            yield from _meaning(item)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # a docstring
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in sorted(ast.iter_fields(node)):
            if value is not None and value != []:
                yield name
                yield from _meaning(value)
        yield ")"
    else:
        yield repr(node)
