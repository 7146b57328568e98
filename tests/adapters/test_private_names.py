"""Only a `_compat.py` may use a framework's private names."""

import ast
import re
from pathlib import Path

import pytest

import commlib

FRAMEWORKS = "jax|jaxlib|keras|mxnet|optax|py4j|pyspark|ray|tensorflow|torch"
PRIVATE_MODULE = re.compile(
    rf"({FRAMEWORKS})(\.\w+)*\._|tensorflow\.(python|core)\b|keras\.src\b", re.ASCII
)
# These are the standard library's.
STANDARD = {
    "_asdict",
    "_exit",
    "_field_defaults",
    "_fields",
    "_getframe",
    "_inheriting",
    "_make",
    "_replace",
}


def is_private(name):
    return name == "__internal__" or (name.startswith("_") and not name.endswith("__"))


def names_defined_in(tree):
    """Those of functions, classes and variables, and of attributes that are set on `self`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store())
                | ast.keyword(arg=str(name))
            ):
                yield name


def private_uses(tree, ours):
    """Yield the line and name of each private import, and of each underscore that is not ours."""
    for node in ast.walk(tree):
        modules, attributes = [], []
        match node:
            case ast.Import(names=names):
                modules = [each.name for each in names]
            case ast.ImportFrom(module=str(module), names=names):
                modules = [f"{module}.{each.name}" for each in names]
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr" | "delattr"),
                    args=[_, ast.Constant(value=str(name)), *_],
                )
            ):
                attributes = [name]
        found = [each for each in modules if PRIVATE_MODULE.match(each)]
        found += [each for each in attributes if is_private(each) and each not in ours]
        yield from ((node.lineno, each) for each in found)


def test_no_other_file_uses_them():
    root = Path(commlib.__file__).parent
    files = [*root.rglob("*.py"), root / "_core.pyi"]
    trees = {path: ast.parse(path.read_text()) for path in files if path.name != "_compat.py"}
    assert root / "torch" / "gradient.py" in trees
    ours = STANDARD | {path.stem for path in root.iterdir()}
    ours |= {name for tree in trees.values() for name in names_defined_in(tree)}
    uses = [
        f"{path.relative_to(root)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in private_uses(tree, ours)
    ]
    assert not uses, "\n".join(uses)


@pytest.mark.parametrize(
    "code",
    [
        "import ray._private.services",
        "from jax._src import core",
        "from keras.src import backend",
        "from tensorflow.python.ops import gradients_util",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "tf.__internal__.tracking",
        "self._wrapped._opt_called = True",
        "getattr(optimizer, '_iterations', None)",
    ],
)
def test_the_scan_finds(code):
    tree = ast.parse(f"self._wrapped = self.__dict__\n{code}")
    assert [line for line, _ in private_uses(tree, set(names_defined_in(tree)))] == [2]
