"""The start-up check of graphs: a replay on inputs that it was not captured with must equal eager execution."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...base.errors import first_line
from ..params import SamplingParams
from .executor import Executor
from .inputs import Layout, Settings
from .records import PrefillChunk, RoundInput
from .runner import RoundTensors


def check_graphs(executor: Executor) -> None:
    """Tries the smallest and the largest shape, and has the executor run eagerly if either fails.

    It writes to the first pages, so it must come before any request.
    """
    for shape in {executor.shapes[0], executor.shapes[-1]}:
        layout = Layout(1, shape, executor.pads)
        expected = _run(executor, layout, executor.eager(layout), root=2)  # if this raises, the fault is no graph's
        executor.prepare(layout)
        if layout not in executor.graphs:
            continue
        try:
            _run(executor, layout, executor.graphs[layout], root=1)
            found = _run(executor, layout, executor.graphs[layout], root=2)
        except Exception as error:  # a driver can raise anything
            return executor.stop_replaying(f"a graph could not be replayed ({first_line(error)})")
        if not all(map(torch.equal, found, expected)):
            return executor.stop_replaying("a graph's result differs from eager execution's")


def _run(executor: Executor, layout: Layout, run: Callable[[], RoundTensors], root: int) -> list[Tensor]:
    root %= executor.runner.target.vocab_size
    pages = list(range(1, 1 + -(-(1 + executor.lookahead) // executor.page_size)))
    settings = Settings.of(SamplingParams(temperature=0.7).resolved({}), seed=root)
    executor.prefill([PrefillChunk(0, pages, 0, [0, root])])
    executor.inputs.write(layout, RoundInput(layout.shape, [0], [1], [root], [0], [pages], [()]), [settings])
    tensors = run()
    return [tensors.hidden.nan_to_num(0), *(tensor.clone() for tensor in vars(tensors.accepted).values())]
