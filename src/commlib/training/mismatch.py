"""The error for ranks that disagree on an operation."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from commlib._util.text import name_ranks
from commlib.errors import MismatchError
from commlib.training.signatures import Signature


class TensorMismatchError(MismatchError):
    """The ranks made the same kind of call, and differ first in the tensor at `position`."""

    position: int


def mismatch(by_rank: Mapping[int, Signature]) -> MismatchError:
    """Return an error that lists each rank's call, with the first tensor that differs."""
    signatures = list(by_rank.values())
    longest = max(len(signature.specs) for signature in signatures)
    differing = (i for i in range(longest) if len({s.specs[i : i + 1] for s in signatures}) > 1)
    position = next(differing, None)
    calls = {rank: _describe(each, position or 0, longest > 1) for rank, each in by_rank.items()}
    message = disagreement(signatures[0].key, calls)
    if position is None or len({signature.kind for signature in signatures}) > 1:
        return MismatchError(message)
    error = TensorMismatchError(message)
    error.position = position
    return error


def disagreement(subject: str, calls: Mapping[int, str]) -> str:
    """Return a mismatch's message, which lists each different call with its ranks."""
    rows: dict[str, list[int]] = {}
    for rank in sorted(calls):
        rows.setdefault(calls[rank], []).append(rank)
    width = max(len(name_ranks(ranks)) for ranks in rows.values())
    table = "".join(f"  {name_ranks(ranks):{width}}  {call}\n" for call, ranks in rows.items())
    return f"the ranks disagree on {subject}\n{table}No tensor was changed, and the job can go on."


def label_of(variable: Any) -> str:
    return str(getattr(variable, "path", None) or getattr(variable, "name", "a tensor"))


@contextlib.contextmanager
def labelled(labels: Sequence[str]) -> Iterator[None]:
    """Add the tensor's label to a `TensorMismatchError` that the block raises.

    Labels are not compared between ranks, since they contain counters such as `dense_3`.
    """
    try:
        yield
    except TensorMismatchError as error:
        if error.position < len(labels):
            label = labels[error.position]
            error.args = (f"{error}\nOn this rank, that tensor belongs to {label!r}.",)
        raise


def _describe(signature: Signature, index: int, is_group: bool) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in signature.arguments)
    text = f"{signature.kind}({arguments})"
    if is_group:
        text += f" of {len(signature.specs)} tensors, and number {index} is"
    if index >= len(signature.specs):
        return f"{text} missing" if is_group else text
    name, dtype, shape = signature.specs[index]
    extents = ", ".join("*" if extent is None else str(extent) for extent in shape)
    place = "" if signature.device == "cpu" else f" on {signature.device}"
    return f"{text} {f'{name!r} ' if name else ''}{dtype}[{extents}]{place}"
