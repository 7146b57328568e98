"""`torch.profiler` shows each call, with its sizes."""

import pytest

torch = pytest.importorskip("torch")
dist = torch.distributed


def events_of(function):
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    events = [event for event in profile.events() if event.name.startswith("commlib:")]
    return [(event.name.removeprefix("commlib:"), event.input_shapes) for event in events]


@pytest.mark.parametrize("async_op", [False, True])
def test_each_collective_is_one_event(on_two, async_op):
    @on_two
    def _(rank):
        x, whole, parts = torch.ones(3), torch.ones(6), [torch.ones(3), torch.ones(3)]
        on_root = parts if rank == 0 else None
        calls = [
            ("all_reduce", [[3]], dist.all_reduce, x),
            ("all_reduce", [[3]], dist.all_reduce, x.int(), dist.ReduceOp.AVG),
            ("reduce", [[3]], dist.reduce, x, 0),
            ("broadcast", [[3]], dist.broadcast, x, 0),
            ("all_gather", [[3]], dist.all_gather, parts, x),
            ("all_gather", [[3]], dist.all_gather_into_tensor, whole, x),
            ("reduce_scatter", [[3], [3]], dist.reduce_scatter, x, parts),
            ("reduce_scatter", [[6]], dist.reduce_scatter_tensor, x, whole),
            ("gather", [[3]], dist.gather, x, on_root, 0),
            ("scatter", [[3]], dist.scatter, x, on_root, 0),
            ("all_to_all", [[6]], dist.all_to_all_single, whole.clone(), whole),
            ("barrier", [], dist.barrier),
        ]

        def run():
            for _, _, function, *arguments in calls:
                if work := function(*arguments, async_op=async_op):
                    work.wait()

        events = [event for event in events_of(run) if event[0] != "wait"]
        assert events == [call[:2] for call in calls]


def test_the_wait_for_an_asynchronous_call_is_an_event_of_its_own(on_two):
    @on_two
    def _(rank):
        events = events_of(lambda: dist.all_reduce(torch.ones(3), async_op=True).wait())
        assert events == [("all_reduce", [[3]]), ("wait", [[3]])]


def test_messages_and_ddp(on_two):
    @on_two
    def _(rank):
        name = "recv" if rank else "send"
        assert events_of(lambda: getattr(dist, name)(torch.ones(5), 1 - rank))[0] == (name, [[5]])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
        events = events_of(lambda: model(torch.ones(4)).sum().backward())
        assert ("all_reduce", [[10]]) in events
