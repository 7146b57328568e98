"""Declaring a Spark ML param in one line, with its check, its default, its getter and setter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from pyspark.ml.param import Param, Params

from commlib._util import checks
from commlib.spark import _compat

Check = Callable[[str, Any], Any]
"""Takes the param's name and a value, and returns the value to keep."""

_SETTER_DOC = """Set {}.

Args:
    value: The new value, or None for the default.

Returns:
    This stage.
"""


class CheckedParam(Param):  # type: ignore[misc]
    def __init__(self, doc: str, check: Check | None = None, default: Any = None) -> None:
        super().__init__(_compat.placeholder_parent(), "", doc)
        self.default = default
        self._check = check

    def __set_name__(self, owner: type, name: str) -> None:
        check, default = self._check, self.default
        self.name = name
        self.typeConverter = lambda value: (
            value if check is None or value is None else check(name, value)
        )

        def getter(self: Any) -> Any:
            value = self.getOrDefault(name)
            return default if value is None else value

        def setter(self: Any, value: Any) -> Any:
            return self.setParams(**{name: value})

        getter.__doc__ = f"Return {self.doc}."
        setter.__doc__ = _SETTER_DOC.format(self.doc)
        for verb, method in ("get", getter), ("set", setter):
            method.__name__ = verb + name.title().replace("_", "")
            if method.__name__ not in vars(owner):
                setattr(owner, method.__name__, method)


class Stage(Params):  # type: ignore[misc]
    """Takes its params as keywords, of which None means the default."""

    def __init__(self, **params: Any) -> None:
        super().__init__()
        _compat.set_defaults(self, {param.name: param.default for param in self._checked_params()})
        self.setParams(**params)

    def setParams(self, **params: Any) -> Self:
        """Set several params at once.

        Args:
            **params: The new values by name. None means the default.

        Returns:
            This stage.

        Raises:
            TypeError: There is no such param, or a value has the wrong type.
            ValueError: A value is out of range.
        """
        known = {param.name for param in self.params}
        if unknown := sorted(params.keys() - known):
            raise TypeError(f"{type(self).__name__} has no param {unknown[0]!r}")
        _compat.set_params(self, params)
        return self

    def _checked_params(self) -> list[CheckedParam]:
        return [param for param in self.params if isinstance(param, CheckedParam)]

    def _values(self) -> dict[str, Any]:
        given = {param: self.getOrDefault(param) for param in self._checked_params()}
        return {p.name: p.default if value is None else value for p, value in given.items()}


def at_least(lowest: int) -> Check:
    return lambda name, value: checks.integer(name, value, lowest)


def instance_of(kind: Any, words: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {words}, not a {type(value).__name__}")
        return value

    return check


flag = instance_of(bool, "True or False")
text = instance_of(str, "a string")
function = instance_of(Callable, "a function")
mapping = instance_of(Mapping, "a dict")


def seconds(name: str, value: Any) -> float:
    return checks.number(name, value, above=0)


def names(name: str, value: Any) -> list[str]:
    listed = [value] if isinstance(value, str) else value
    if not (isinstance(listed, Sequence) and listed and all(isinstance(x, str) for x in listed)):
        raise TypeError(f"{name} must be a list of the names of columns, not {value!r}")
    return list(listed)


def shapes(name: str, value: Any) -> list[list[int]]:
    try:
        return [[-1 if size is None else size.__index__() for size in shape] for shape in value]
    except (TypeError, AttributeError):
        raise TypeError(
            f"{name} must have a shape for each column, as in [[-1, 28, 28]], not {value!r}"
        ) from None


def check_count(values: Mapping[str, Any], name: str, columns: str) -> None:
    """Raise unless the param `name` is unset, or has an entry for each of those in `columns`."""
    if values.get(name) is not None and len(values[name]) != len(values[columns]):
        raise ValueError(
            f"{name} must have an entry for each of the {len(values[columns])} {columns}, "
            f"but has {len(values[name])}"
        )
