"""Passes over data without gradients, in its own order, each sample once over all processes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from surefoot.data import Batch, Loading, Purpose, in_order, reseed, to_device
from surefoot.data.seeds import undisturbed
from surefoot.errors import SurefootError
from surefoot.trainer.loss import Info
from surefoot.trainer.passes import Pass
from surefoot.trainer.phases import Objective
from surefoot.trainer.prepared import Prepared
from surefoot.trainer.totals import Term, combine, read


@contextmanager
def _batches(prepared: Prepared, data: Any, loading: Loading) -> Iterator[Iterator[Batch]]:
    # One seed for every evaluation, so that random masks and crops do not move the score.
    with (
        undisturbed(),
        prepared.topology.world.naming_failures(),
        closing(in_order(data, loading, 0, prepared.topology.batch)) as batches,
        torch.no_grad(),
        prepared.modes.evaluating(),
        prepared.strategy.evaluating(),
    ):
        yield batches


def named_sets(data: Any) -> dict[str, Any]:
    """Each data set, by the prefix of its results. One that is alone has none."""
    if isinstance(data, Mapping) and data and all(isinstance(name, str) for name in data):
        return {f"{name}/": each for name, each in data.items()}
    return {"": data}


def is_indexed(data: Any) -> bool:
    """Reading such data changes nothing, whereas a stream may be used up."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    return hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset | Iterator)


def evaluate(
    prepared: Prepared,
    objective: Objective,
    data: Any,
    loading: Loading,
    info: Info,
    alive: Callable[[], object] = bool,
    most_batches: int | None = None,
) -> dict[str, float]:
    """The weighted means of the loss and stats, and the metrics. `alive` is called each batch."""
    metrics = prepared.new_metrics()
    terms: list[Term] = []
    with _batches(prepared, data, loading) as batches:
        for batch in islice(batches, most_batches):
            alive()
            result = Pass()
            prepared.passes.evaluate(objective, batch, info, result)
            terms += result.terms
            metrics.update(result.outputs)
    everyone = prepared.topology.batch.gather(read(terms)[0])
    means = combine([term for process in everyone for term in process], 0).means
    computed = metrics.take()
    if prepared.settings.metrics and not computed and most_batches is None:
        raise SurefootError(
            "The metrics were given nothing to measure. Return their arguments from the loss "
            "function, as in surefoot.Loss(loss, outputs=(predictions, targets))."
        )
    return {"loss": float("nan"), **means, **computed}


def predict(
    prepared: Prepared, function: Callable[..., Any], data: Any, loading: Loading, info: Info
) -> list[Any]:
    mine = []
    # A loader that does no batching hands over items whose number of samples is only a guess.
    counted = not (isinstance(data, DataLoader) and data.batch_sampler is None)
    with _batches(prepared, data, loading) as batches:
        for batch in batches:
            for part in batch.micro_batches:
                reseed(0, batch.number, part.index, Purpose.EVALUATE)
                returned = prepared.passes.call(function, info, part.data)
                if not part.samples:
                    continue
                rows = _rows(returned)
                if counted and len(rows) != part.samples:
                    raise SurefootError(
                        f"The prediction function returned {len(rows)} rows for {part.samples} "
                        "samples. Return one row for each, along the first dimension."
                    )
                mine.append((batch.number, part.index, rows))
    parts = [part for process in prepared.topology.batch.gather(mine) for part in process]
    return [row for *_, rows in sorted(parts, key=lambda part: part[:2]) for row in rows]


def _rows(returned: Any) -> list[Any]:
    """One entry for each sample, from a result that has them as its first dimension."""
    if isinstance(returned, Mapping | tuple):
        named = isinstance(returned, Mapping)
        values = returned.values() if isinstance(returned, Mapping) else returned
        columns = [_rows(each) for each in values]
        if len(set(map(len, columns))) == 1:
            rows = zip(*columns, strict=True)
            return [dict(zip(returned, row, strict=True)) if named else row for row in rows]
    elif isinstance(returned, Tensor) and returned.ndim:
        # Copied, as a row cut from a larger tensor would keep all of it in memory.
        return list(returned.to("cpu", copy=True))
    elif isinstance(returned, list) or (isinstance(returned, np.ndarray) and returned.ndim):
        return to_device(list(returned), "cpu")
    raise SurefootError(
        "The prediction function must return one row for each sample: a tensor, an array or a "
        f"list, or a dict or tuple of equally long ones. It returned a {type(returned).__name__}."
    )


def call_model(model: Any, batch: Any) -> Any:
    """The default prediction: a dict is keywords, and of a pair the first is the input."""
    if isinstance(batch, Mapping):
        returned = model(**batch)
    else:
        returned = model(batch[0] if isinstance(batch, list | tuple) else batch)
    return getattr(returned, "logits", returned)
