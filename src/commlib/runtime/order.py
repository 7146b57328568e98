"""What one host is told to run."""

from typing import Any, NamedTuple, Self

from commlib.runtime.link import from_wire, to_wire


class Order(NamedTuple):
    command: list[str]
    env: dict[str, str]
    """Added to the host's own environment."""
    places: dict[int, dict[str, str]]
    """The host's ranks, each with its own variables."""
    bind: bool
    among: tuple[int, int] | None = None
    """If the host has further ranks: the first slot of these, and the number of all slots."""

    def fields(self) -> dict[str, object]:
        return {
            "command": [to_wire(word) for word in self.command],
            "env": {to_wire(name): to_wire(value) for name, value in self.env.items()},
            "places": self.places,
            "bind": self.bind,
            "among": self.among,
        }

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        return cls(
            [from_wire(word) for word in fields["command"]],
            {from_wire(name): from_wire(value) for name, value in fields["env"].items()},
            {int(rank): place for rank, place in fields["places"].items()},
            fields["bind"],
            fields["among"] and tuple(fields["among"]),
        )
