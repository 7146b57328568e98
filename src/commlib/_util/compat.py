"""Access to a framework's private names, which any of its releases may move or remove."""

import pkgutil
import sys
from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass(frozen=True)
class PrivateNames:
    """Looks up one framework's private names. Each adapter has one, in its `_compat.py`.

    A name that has moved raises `ImportError`, which `hasattr` and `getattr` do not swallow.
    Importing a `_compat.py` must never raise it, so that the other features still work.
    """

    framework: str
    """The name of the top-level module, such as "jax"."""
    supported: str
    """The versions that are known to have the names, such as "0.6 to 0.12"."""

    def resolve(self, name: str) -> Any:
        """Import and return `name`, which is "package.module" or "package.module:attribute"."""
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise self.moved(name.replace(":", ".")) from error

    def resolve_or_stub(self, name: str) -> Any:
        """Return a function or class now, for a hot path or as a base class.

        If it has moved, return a class in its place that raises when it is called.
        """
        try:
            return self.resolve(name)
        except ImportError:

            def fail(*args: Any, **kwargs: Any) -> NoReturn:
                raise self.moved(name.replace(":", ".").removesuffix(".__get__"))

            return type("Moved", (), {"__new__": fail})

    def get(self, owner: Any, attribute: str) -> Any:
        """Return a private attribute of one of the framework's objects or classes."""
        try:
            return getattr(owner, attribute)
        except AttributeError as error:
            kind = owner if hasattr(owner, "__name__") else type(owner)
            raise self.moved(f"{kind.__name__}.{attribute}") from error

    def set(self, owner: Any, attribute: str, value: Any) -> None:
        """Replace a private attribute. It must exist, or the framework would ignore the change."""
        self.get(owner, attribute)
        setattr(owner, attribute, value)

    def moved(self, name: str) -> ImportError:
        """Return the error for a private name that the installed version lacks."""
        installed = getattr(sys.modules.get(self.framework), "__version__", "(unknown version)")
        return ImportError(
            f"this feature of commlib uses {name}, which {self.framework} {installed} does not "
            f"have. commlib supports {self.framework} {self.supported}: install one of those "
            "versions, or a newer commlib",
            name=self.framework,
        )
