"""A compiled program, as XLA serializes it: its collectives, and the order in which they run.

A program is a sequence of *thunks*, which XLA runs concurrently where their buffers allow. The
numbers here are those of the fields in XLA's protocol buffers, which are private to jaxlib.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from commlib.jax.distributed.protobuf import Proto, read_varint

# ExecutableAndOptionsProto, and the paths from it.
_RESULT = 1
_DEVICE_ASSIGNMENT = (2, 3, 9)
# CompilationResultProto and TargetMachineOptionsProto
_SEQUENCE, _MACHINE = 6, 9
_FEATURES = 3
# ThunkSequenceProto and ResourceUsersProto
_THUNKS, _RESOURCES = 1, 2
_USERS = 1
# ThunkProto
_KIND, _INFO, _CALL, _CONDITIONAL, _WHILE, _COLLECTIVE = 1, 2, 3, 4, 10, 18
# For each kind of control flow, the fields that hold sequences.
_NESTED = {_CALL: (1,), _CONDITIONAL: (1,), _WHILE: (1, 2)}
# CollectiveThunkProto
_PARAMETERS, _BUFFERS = 1, 2
_OPERATIONS = {4: "all_gather", 5: "all_reduce", 6: "all_to_all", 7: "reduce_scatter", 8: "permute"}
_ALL_GATHER = 4
# CollectiveThunkProto.OpBuffers, each of its entries, and ShapeProto
_SOURCES, _DESTINATIONS = 1, 2
_SHAPE = 1
_DTYPE, _DIMENSIONS = 2, 3
# PrimitiveType
_UINT16, FLOAT16, BFLOAT16 = 7, 10, 16

# XLA runs a sequence of up to eight thunks strictly in order. Relying on two leaves a margin.
_SHORT_SEQUENCE = 2


@dataclass(frozen=True)
class Collective:
    name: str
    """Its name in the optimized HLO."""
    operation: str
    devices: tuple[int, ...]
    """The ids of the devices that take part with ours, in XLA's order."""
    operands: list[tuple[int, int]]
    """For each, XLA's number for its dtype, and how many elements this device sends."""


class Program:
    def __init__(self, serialized: bytes) -> None:
        start = 0
        if serialized[0] != _RESULT << 3 | 2:  # A newer jaxlib puts a header and its size first.
            start = sum(read_varint(serialized, 0))
        self._header = serialized[:start]
        self._whole = Proto(memoryview(serialized)[start:])
        self._result = self._whole.message(_RESULT)
        partitions = self._whole.message(*_DEVICE_ASSIGNMENT).messages(3)
        # The id of each device, by replica and then by partition.
        self._ids = list(zip(*(partition.integers(1) for partition in partitions), strict=True))
        if _SEQUENCE not in self._result or not self._ids:
            raise ValueError("it has no thunks or no devices")

    @property
    def devices(self) -> list[int]:
        return list(itertools.chain.from_iterable(self._ids))

    def collectives(self, device: int) -> Iterator[Collective]:
        """Yield every collective, as the device of that id takes part in it."""
        for thunk in _collectives(self._result.message(_SEQUENCE)):
            collective = thunk.message(_COLLECTIVE)
            sources = collective.message(_BUFFERS).messages(_SOURCES)
            shapes = [source.message(_SHAPE) for source in sources]
            yield Collective(
                thunk.message(_INFO).text(1),
                next((name for field, name in _OPERATIONS.items() if field in collective), "other"),
                self._group(collective.message(_PARAMETERS), device),
                [
                    (shape.integer(_DTYPE), math.prod(shape.integers(_DIMENSIONS)))
                    for shape in shapes
                ],
            )

    def adapted(self, *, was_compiled_here: bool = False) -> bytes | None:
        """Return the program as commlib must run it, or None if that needs no change."""
        original = self._result.message(_SEQUENCE)
        retyped = _retyped(original)
        sequence = _ordered(retyped or original) or retyped
        if sequence is None:
            return None
        result = Proto(bytes(self._result)).set(_SEQUENCE, [sequence])
        if was_compiled_here and _MACHINE in result:
            # The loader would log that the processor lacks the two "prefer-no" features, which only
            # guide the compiler. It adds them again to any list that has AVX-512.
            machine = result.message(_MACHINE)
            features = re.sub(r",\+(prefer-no-|avx512)\w*", "", machine.text(_FEATURES))
            result.set(_MACHINE, [machine.set(_FEATURES, [features.encode()])])
        return self._header + bytes(Proto(bytes(self._whole)).set(_RESULT, [result]))

    def _group(self, parameters: Proto, device: int) -> tuple[int, ...]:
        """Apply the rules by which StableHLO's collectives form their process groups."""
        replica, partition = divmod(self.devices.index(device), len(self._ids[0]))
        groups = [group.integers(1) for group in parameters.messages(4)]

        def among(candidates: list[int] | list[tuple[int, ...]], own: int) -> list[int]:
            return next((group for group in groups if own in group), list(range(len(candidates))))

        has_channel, global_ids = parameters.integer(2), parameters.message(3)
        if not has_channel:
            return tuple(self._ids[each][partition] for each in among(self._ids, replica))
        if not global_ids.integer(2):  # The attribute is absent.
            row = list(self._ids[replica])
            return tuple(row[each] for each in among(row, partition))
        if not global_ids.integer(1):
            return tuple(one for each in among(self._ids, replica) for one in self._ids[each])
        devices = self.devices
        return tuple(devices[each] for each in among(devices, devices.index(device)))


def _collectives(sequence: Proto) -> Iterator[Proto]:
    for thunk in sequence.messages(_THUNKS):
        if _COLLECTIVE in thunk:
            yield thunk
        for inner in _sequences_in(thunk):
            yield from _collectives(inner)


def _sequences_in(thunk: Proto) -> Iterator[Proto]:
    for kind, fields in _NESTED.items():
        if kind in thunk:
            for field in fields:
                yield from thunk.message(kind).messages(field)


def _retyped(sequence: Proto) -> Proto | None:
    """Return `sequence` with 16-bit floats gathered as integers, or None if it gathers none.

    XLA has no MPI datatype for those floats, and a gather only moves their bits.
    """
    thunks = sequence.messages(_THUNKS)
    changed = [_retype_gather(thunk) or _change_inside(thunk, _retyped) for thunk in thunks]
    return sequence.set(_THUNKS, thunks) if any(changed) else None


def _retype_gather(thunk: Proto) -> bool:
    collective, has_changed = thunk.message(_COLLECTIVE), False
    if _ALL_GATHER not in collective:
        return False
    buffers = collective.message(_BUFFERS)
    for side in (_SOURCES, _DESTINATIONS):
        entries = buffers.messages(side)
        for entry in entries:
            if (shape := entry.message(_SHAPE)).integer(_DTYPE) in (FLOAT16, BFLOAT16):
                entry.set(_SHAPE, [shape.set_integer(_DTYPE, _UINT16)])
                has_changed = True
        buffers.set(side, entries)
    thunk.set(_COLLECTIVE, [collective.set(_BUFFERS, [buffers])])
    return has_changed


def _ordered(sequence: Proto) -> Proto | None:
    """Return `sequence` with its collectives in a fixed order, or None if they are already.

    XLA starts plain collectives in a fixed order. But it does not wait for a loop, branch or call
    that holds one, so a later collective may overtake it on some ranks and not on others.
    """
    thunks = sequence.messages(_THUNKS)
    nested = [
        index
        for index, thunk in enumerate(thunks)
        if any(next(_collectives(inner), None) for inner in _sequences_in(thunk))
    ]
    changed = [index for index in nested if _change_inside(thunks[index], _ordered)]
    others = len(nested) - 1 + sum(_COLLECTIVE in thunk for thunk in thunks)
    if not (nested and others and len(thunks) > _SHORT_SEQUENCE):
        return sequence.set(_THUNKS, thunks) if changed else None

    # Each such thunk becomes a stage, as does each run between them. Stages run one at a time.
    cuts = sorted({0, len(thunks), *nested, *(index + 1 for index in nested)})
    stages = [_slice(sequence, thunks, *ends) for ends in itertools.pairwise(cuts)]
    info = thunks[0].message(_INFO)
    while len(stages) > 1:
        calls = [_call(stage, info) for stage in stages]
        stages = [
            Proto().set(_THUNKS, calls[start : start + _SHORT_SEQUENCE])
            for start in range(0, len(calls), _SHORT_SEQUENCE)
        ]
    return stages[0]


def _change_inside(thunk: Proto, change: Callable[[Proto], Proto | None]) -> bool:
    """Apply `change` to the sequences that `thunk` holds, and tell whether any has changed."""
    if (kind := next((kind for kind in _NESTED if kind in thunk), None)) is None:
        return False
    control_flow, has_changed = thunk.message(kind), False
    for field in _NESTED[kind]:
        before = control_flow.messages(field)
        after = [change(sequence) for sequence in before]
        if any(after):
            control_flow.set(field, [new or old for new, old in zip(after, before, strict=True)])
            has_changed = True
    if has_changed:
        thunk.set(kind, [control_flow])
    return has_changed


def _slice(sequence: Proto, thunks: list[Proto], start: int, stop: int) -> Proto:
    resources = []
    for resource in sequence.messages(_RESOURCES):
        if users := [user - start for user in resource.integers(_USERS) if start <= user < stop]:
            resources.append(resource.set_integers(_USERS, users))
    return Proto().set(_THUNKS, thunks[start:stop]).set(_RESOURCES, resources)


def _call(sequence: Proto, info: Proto) -> Proto:
    named = Proto(bytes(info)).set(1, [b"commlib.stage"])
    called = Proto().set(_NESTED[_CALL][0], [sequence])
    return Proto().set(_KIND, [b"call"]).set(_INFO, [named]).set(_CALL, [called])
