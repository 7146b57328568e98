"""A private name of PyTorch's that has moved gives an error with the supported versions."""

import re
import sys
import types

import pytest

torch = pytest.importorskip("torch")
c10d = torch.distributed.distributed_c10d

from commlib.torch_distributed import _compat, tensors  # noqa: E402


def moved(name):
    installed = re.escape(torch.__version__)
    return pytest.raises(ImportError, match=f"{name}.* torch {installed} .* torch 2.7 to 2.14")


@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        (torch._C, "_current_graph_task_id", _compat.in_backward),
        (torch.autograd.Variable, "_execution_engine", lambda: _compat.after_backward(print)),
        (c10d, "_new_process_group_helper", _compat.backend_of_each_device),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_name_that_is_gone(monkeypatch, owner, name, use):
    monkeypatch.delattr(owner, name)
    with moved(name):
        use()


def test_an_attribute_that_is_gone():
    with moved("_base"):
        _compat.is_lone_scalar(types.SimpleNamespace(numel=lambda: 1, is_sparse=False))
    with moved("_set_unwrap_func"):
        _compat.set_unwrap_function(object(), print)
    with moved("__getstate__"):
        _compat.premul_factor(object())


def test_a_module_that_is_gone_fails_only_the_tensors_that_need_it(monkeypatch):
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(print)

    monkeypatch.setitem(sys.modules, "torch.distributed._functional_collectives", None)
    _compat.async_tensor_type.cache_clear()
    assert tensors.plain_view(torch.nn.Parameter(torch.ones(1))).tolist() == [1]
    with moved("AsyncCollectiveTensor"):
        tensors.plain_view(torch.Tensor._make_subclass(Wrapper, torch.ones(1)))


def test_a_variable_of_a_calling_function():
    def in_pytorch(function):
        code = function.__code__.replace(co_name="batch_isend_irecv")
        return types.FunctionType(code, vars(c10d))

    assert _compat.current_batch() is None
    assert in_pytorch(lambda p2p_op_list, read: read())([7], _compat.current_batch) == [7]
    with moved("p2p_op_list"):
        in_pytorch(lambda renamed, read: read())([7], _compat.current_batch)


def test_pytorch_still_has_the_private_methods_that_are_overridden():
    bases = c10d.ProcessGroup, c10d.Work, c10d.ProcessGroupGloo
    assert [name for name in _compat._ALIASES if not any(hasattr(x, name) for x in bases)] == []
