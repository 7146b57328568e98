"""What a public docstring must have. As a script, it prints the problems of the named modules."""

import enum
import importlib
import inspect
import re
import runpy
import sys
import types
from pathlib import Path

_ARGUMENT = re.compile(r"^    ([\w*, ]+?)(?: \(.*\))?:(?: |$)", re.M)
_NO_RESULT = ("None", "NoReturn", "Never")
# Programs get these from the library, as they do exceptions, and never call their constructors.
_NOT_CONSTRUCTED = ("Communicator", "Peers")


def problems_of(module):
    """Yield a line for each thing that the docstrings of a module's public names lack."""
    package = module.__name__.partition(".")[0]

    def is_ours(value):
        return (getattr(value, "__module__", None) or "").partition(".")[0] == package

    if not module.__doc__:
        yield f"{module.__name__}: no docstring"
    names = getattr(module, "__all__", None)
    if names is None:
        own = (n for n, x in vars(module).items() if getattr(x, "__module__", 0) == module.__name__)
        names = [name for name in own if not name.startswith("_")]
    for name in names:
        value, label = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.isclass(value) and is_ours(value):
            yield from _of_class(label, value, is_ours)
        elif callable(value) and is_ours(value):
            yield from _of_function(label, value)


def _of_class(label, kind, is_ours):
    ours = [base for base in kind.__mro__ if is_ours(base)]
    doc = inspect.cleandoc(vars(kind).get("__doc__") or "")
    if not doc or doc.startswith(f"{kind.__name__}("):  # the second is a dataclass's default
        yield f"{label}: no docstring"
    elif not (issubclass(kind, BaseException | enum.Enum) or kind.__name__ in _NOT_CONSTRUCTED):
        yield from _of_constructor(label, kind, ours)

    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        owners = [base for base in kind.__mro__ if name in vars(base)]
        # An override of a framework's method, such as a Keras callback's, is described there.
        if name.startswith("_") or not all(map(is_ours, owners)):
            continue
        member = vars(owners[0])[name]
        if isinstance(member, property):
            if not any(vars(base)[name].__doc__ for base in owners):
                yield f"{label}.{name}: no docstring"
        elif inspect.isclass(member):
            if is_ours(member):
                yield from _of_class(f"{label}.{name}", member, is_ours)
        elif callable(getattr(kind, name)):
            # An override need not repeat what the method of its base class says.
            found = [list(_of_function(f"{label}.{name}", getattr(base, name))) for base in owners]
            yield from found[0] if all(found) else ()


def _of_constructor(label, kind, ours):
    owner = next((base for base in ours if {"__init__", "__new__"} & vars(base).keys()), None)
    if owner is None:
        return
    constructor = owner.__init__ if "__init__" in vars(owner) else owner.__new__
    if not inspect.isfunction(constructor):
        return
    docs = (inspect.cleandoc(each.__doc__ or "") for each in (kind, owner, constructor))
    named = {name for doc in docs for name in _named(doc, "Args") | _named(doc, "Attributes")}
    if missing := [name for name in _parameters(constructor) if name not in named]:
        yield f"{label}: Args lacks {', '.join(missing)}"


def _of_function(label, function):
    doc = inspect.cleandoc(function.__doc__ or "")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        # nanobind gives the signature as the docstring's first line.
        first, _, doc = doc.partition("\n\n")
        inside, _, result = first.partition("(")[2].rpartition(") -> ")
        parameters, takes_any = re.findall(r"(?:^|, )\**(\w+):", inside), "**" in inside
    else:
        parameters, result = _parameters(function), signature.return_annotation
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        result = None if result is signature.empty else getattr(result, "__name__", result)
    if not doc:
        yield f"{label}: no docstring"
        return
    named = _named(doc, "Args")
    if missing := [name for name in parameters if name not in named]:
        yield f"{label}: Args lacks {', '.join(missing)}"
    if not takes_any and (unknown := sorted(named.difference(parameters))):
        yield f"{label}: Args names {', '.join(unknown)}, which it does not take"
    says_result = doc.startswith("Return") or re.search(r"^(Returns|Yields):$", doc, re.M)
    if str(result) not in _NO_RESULT and not says_result:
        yield f"{label}: no Returns"


def _parameters(function):
    return [
        name
        for name in inspect.signature(function).parameters
        if name not in ("self", "cls", "_cls")
    ]


def _named(doc, section):
    """Return the names that a section describes. One entry may have several, as in `a, b: ...`."""
    body = re.search(rf"^{section}:\n((?:(?:    .*)?\n)*)", doc + "\n", re.M)
    entries = _ARGUMENT.findall(body[1]) if body else []
    return {name for entry in entries for name in re.findall(r"\w+", entry)}


def _with_submodules(module):
    """Yield a module, and those in its `__all__`, such as an adapter's `elastic`."""
    yield module
    for name in getattr(module, "__all__", ()):
        if isinstance(value := getattr(module, name), types.ModuleType):
            yield from _with_submodules(value)


if __name__ == "__main__":
    # As when the manual is built, which replaces MXNet with a mock if it is not installed.
    runpy.run_path(str(Path(__file__).parents[1] / "docs" / "conf.py"))
    modules = (importlib.import_module(name) for name in sys.argv[1:])
    for module in dict.fromkeys(each for top in modules for each in _with_submodules(top)):
        for problem in problems_of(module):
            print(problem)
