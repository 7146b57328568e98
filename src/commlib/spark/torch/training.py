"""A rank's training loop."""

import io
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

import commlib.torch as hvd
from commlib.spark.common.archive import Parts
from commlib.spark.common.dataset import Batch
from commlib.spark.common.fitting import FitContext
from commlib.spark.common.plan import FitResult
from commlib.spark.torch import packing, tensors
from commlib.spark.torch.objective import Objective
from commlib.torch.loading import OptimizerContent, read_optimizer, write_optimizer

_STATE = "state.pt"


def train(fit: FitContext) -> FitResult | None:
    plan, dataset, is_root = fit.plan, fit.dataset, fit.comm.rank == 0
    objects = packing.unpack(plan.objects)
    model, optimizer = objects["model"], objects["optimizer"]
    device = _device(fit)
    _move(model, optimizer, device)
    if plan.resumed is not None:
        _restore(fit, plan.resumed.parts, model, optimizer)
    _scale_rates(optimizer, fit.lr_change)
    sizes = fit.output_sizes(tensors.predict(model, dataset.sample().features))

    _swap_class(model, torch.nn.SyncBatchNorm, hvd.SyncBatchNorm)
    compression = objects["gradient_compression"] or hvd.Compression.none
    distributed = hvd.DistributedOptimizer(optimizer, compression=compression)
    objective, converter = (
        Objective(objects, plan.label_cols, device),
        tensors.TensorConverter(model),
    )
    make_step = objects["train_minibatch_fn"]

    def run(step: Callable[..., Any], batches: Iterable[Batch]) -> dict[str, Any]:
        totals: Any = 0.0
        rows = 0
        for features, columns, weights in batches:
            labels = [converter.tensor(each) for each in columns]
            outputs, loss = step(
                model, distributed, objective.match, objective.loss,
                converter.inputs(features), labels,
                None if weights is None else converter.tensor(weights),
            )  # fmt: skip
            values = loss.item(), *objective.metrics(*objective.match(outputs, labels))
            totals, rows = totals + np.array(values) * len(labels[0]), rows + len(labels[0])
        return objective.named(*fit.mean({"all": totals / max(1, rows)}, rows)["all"])

    train_step = make_step() if make_step else _train_step
    for epoch in range(fit.first_epoch, plan.epochs):
        torch.manual_seed(fit.seed(epoch))
        model.train()
        record = {"epoch": epoch, "train": run(train_step, dataset.training_batches(epoch))}
        # So that all validate the model that is saved, running statistics included.
        hvd.broadcast_parameters(model.named_buffers(), root_rank=0)
        if plan.validation:
            model.eval()
            with torch.no_grad():
                record["validation"] = run(_evaluate, dataset.validation_batches())
        fit.end_epoch(record, lambda: _state(model, optimizer))
        if is_root and plan.verbose:
            print(_summary(record, plan.epochs))
    if not is_root:
        return None
    _swap_class(model, hvd.SyncBatchNorm, torch.nn.SyncBatchNorm)
    _scale_rates(optimizer, 1 / fit.lr_scale)
    return FitResult(
        packing.pack({"model": model.eval(), "optimizer": optimizer}), fit.history, sizes
    )


def _evaluate(
    model: Any, optimizer: Any, match: Any, loss_fn: Any, inputs: Any, labels: Any, weights: Any
) -> tuple[Any, torch.Tensor]:
    outputs, labels = match(model(*inputs), labels)
    return outputs, loss_fn(outputs, labels, weights)


def _train_step(model: Any, optimizer: Any, *rest: Any) -> tuple[Any, torch.Tensor]:
    optimizer.zero_grad()
    outputs, loss = _evaluate(model, optimizer, *rest)
    loss.backward()
    optimizer.step()
    return outputs, loss


def _device(fit: FitContext) -> torch.device:
    gpu = fit.gpu(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def _move(model: torch.nn.Module, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    model.to(device)
    # Loading puts the state beside the parameters.
    write_optimizer(optimizer, read_optimizer(optimizer, lambda leaf: leaf))


def _state(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Parts:
    file = io.BytesIO()
    content = read_optimizer(optimizer, lambda leaf: leaf)
    states = {
        "model": model.state_dict(),
        "optimizer": content.state_dict,
        "verbatim": content.verbatim,
    }
    torch.save(states | {"optimizer_class": type(optimizer).__name__}, file)
    return {_STATE: file.getvalue()}


def _restore(fit: FitContext, parts: Parts, model: torch.nn.Module, optimizer: Any) -> None:
    state = torch.load(io.BytesIO(parts[_STATE]), map_location="cpu", weights_only=True)
    try:
        if state["optimizer_class"] != type(optimizer).__name__:
            raise ValueError(f"Its optimizer is {state['optimizer_class']}.")
        model.load_state_dict(state["model"])
        write_optimizer(optimizer, OptimizerContent(state["optimizer"], state.get("verbatim", {})))
    except (RuntimeError, ValueError) as error:
        raise fit.checkpoint_mismatch(error) from None


def _scale_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        # A NumPy number would make the checkpoint one that cannot be read safely.
        group.update({k: v.item() for k, v in group.items() if isinstance(v, np.generic)})
        if group.get("lr") is not None:
            group["lr"] = group["lr"] * factor


def _swap_class(model: torch.nn.Module, old: type, new: type) -> None:
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
            vars(module).setdefault("process_group", None)


def _summary(record: dict[str, Any], epochs: int) -> str:
    phases = (name for name in ("train", "validation") if name in record)
    losses = ", ".join(f"{name} loss {record[name]['loss']:.4g}" for name in phases)
    return f"epoch {record['epoch'] + 1}/{epochs}: {losses}"
