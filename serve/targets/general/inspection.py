"""Running the unmodified model to learn what it computes: its attention, matrices, norms and output scaling."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....base.models.architecture import Matrix
from ....kernels.records import Scoring
from ..protocol import AttentionShape
from .layers import AttentionCall, choose_implementation

_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}
# These bound the relative error, by the dtype's size in bytes. Families compute norms in float32 at most.
NORM_TOLERANCES = {2: 0.01, 4: 1e-6, 8: 1e-6}


class Unsupported(Exception):
    """The model does something that the engine cannot do. The message continues the words "layer 3 ..."."""


@contextmanager
def without_kernel_packages(model: nn.Module) -> Iterator[None]:
    """Make the model run its own PyTorch code, even if packages such as causal-conv1d or FLA are installed.

    Those packages need a GPU, whereas the unmodified model runs on the CPU. transformers binds them when it imports a
    family, and before release 5.27 it does not check the device.
    """
    source_files = {sys.modules.get(type(module).__module__) for module in model.modules()} - {None}
    with ExitStack() as restoring:
        for source_file in source_files:
            for name, value in list(vars(source_file).items()):
                if in_pytorch := _pytorch_version_of(value):
                    restoring.callback(setattr, source_file, name, value)
                    setattr(source_file, name, in_pytorch)
        yield


def _pytorch_version_of(value: Any) -> Any:
    """Return the function that transformers' `use_kernel_func_from_hub_with_fallback` wrapped in `value`, or None."""
    # If Hugging Face's `kernels` package is installed, it wraps the function once more, in a module.
    function = type(value).forward if isinstance(value, nn.Module) else value
    if not inspect.isfunction(function) or not function.__closure__:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__))
    if "torch_function" in cells:
        return cells["torch_function"].cell_contents
    return _pytorch_version_of(cells["func"].cell_contents) if "func" in cells else None


class ModelTrace(TorchFunctionMode):
    """A record of the attention calls, linear layers and norms in one forward pass of the unmodified model."""

    def __init__(
        self, decoder: Any, layers: nn.ModuleList, device: torch.device, run: Callable[[], Any] | None = None
    ) -> None:
        """Run the pass on the CPU. `device` is where the target will run. `run` is for a module that takes no ids."""
        from transformers import AttentionInterface, AttentionMaskInterface

        super().__init__()
        self.calls: list[AttentionCall] = []
        self.linears: dict[int, tuple[Matrix, Tensor | None]] = {}  # each weight and its bias, by the weight's id
        self.norm_widths: dict[nn.Module, int] = {}
        self._device, self._layer, self._written = device, 0, list[tuple[Tensor, Tensor]]()
        AttentionInterface.register("drafthead_trace", _traced_attention)
        AttentionMaskInterface.register("drafthead_trace", _window_as_mask)
        choose_implementation(decoder, "attn", "drafthead_trace")
        with ExitStack() as hooks, self:
            for index, layer in enumerate(layers):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, at=index: setattr(self, "_layer", at)))
            for module in decoder.modules():
                if "Norm" in type(module).__name__ and not list(module.children()):
                    hooks.enter_context(module.register_forward_pre_hook(self._record_norm, with_kwargs=True))
            tokens = torch.ones(2, 1, dtype=torch.long)
            try:
                run() if run else decoder(input_ids=tokens, position_ids=tokens, use_cache=False)
            except Unsupported as error:
                raise Unsupported(f"layer {self._layer} {error}") from None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is _traced_attention:
            return self._record_attention(*args[1:], **kwargs)
        if name == "linear" and len(args) > 1:
            self._record_linear(Matrix(args[1], False), args[2] if args[2:] else kwargs.get("bias"))
        elif name == "addmm" and not kwargs:
            self._record_linear(Matrix(args[2], True), args[0])
        return function(*args, **kwargs)

    def _record_linear(self, matrix: Matrix, bias: Tensor | None) -> None:
        if isinstance(matrix.parameter, nn.Parameter) and isinstance(bias, nn.Parameter | None):
            self.linears[id(matrix.parameter)] = (matrix, bias)

    def _record_norm(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) == 1 and not kwargs:
            self.norm_widths[module] = args[0].shape[-1]

    def _record_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        rows, num_q_heads, _, head_size = queries.shape
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in _KNOWN_TENSORS:
                raise Unsupported(f"gives its attention {name}, which the engine does not apply")
        if keys.shape[2] != 1 or keys.shape[3] != head_size or values.shape[3] > head_size:
            raise Unsupported(f"has keys of shape {list(keys.shape)} and values of shape {list(values.shape)}")
        if attention_mask is not None and (attention_mask.shape != (1, 1, 1, 1) or attention_mask.dtype != torch.long):
            raise Unsupported("makes an attention mask of its own")
        sinks = options.get("s_aux")
        scoring = Scoring(
            scale=options.get("scaling"),
            window=0 if attention_mask is None else int(attention_mask),
            cap=options.get("softcap") or 0.0,
            sinks=None if sinks is None else sinks.data.flatten().to(self._device, torch.float32),
            num_kv_heads=keys.shape[1],
        )
        # A layer that is handed an earlier layer's keys and values shares that layer's cache.
        earlier = [at for at, (key, value) in enumerate(self._written) if key is keys and value is values]
        kv_layer = earlier[0] if earlier else len(self._written)
        self._written += [] if earlier else [(keys, values)]
        self.calls.append(AttentionCall(AttentionShape(num_q_heads, head_size, scoring), kv_layer, not earlier))
        return queries.new_zeros(rows, 1, num_q_heads, values.shape[3]), None


def _traced_attention(module: Any, queries: Tensor, *others: Any, **options: Any) -> Any:
    """Pass the call to the active `ModelTrace`, in the way that PyTorch's own functions do."""
    return torch.overrides.handle_torch_function(_traced_attention, (queries,), module, queries, *others, **options)


def _window_as_mask(local_size: int | None = None, **_: Any) -> Tensor:
    """Return the layer's sliding window in place of its attention mask.

    Some families state their window nowhere else, and a check on a short text would not reveal it.
    """
    return torch.full((1, 1, 1, 1), local_size or 0)


def as_rms_norm(module: Any, width: int, dtype: torch.dtype) -> tuple[Tensor, float] | None:
    """Return the weight and epsilon with which `module` computes rms_norm(x) * weight, or None if it does not.

    The norm is recognised by its results, so that one kernel can replace any family's. Gemma's stores weight - 1.
    """
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    stored, wide = getattr(module, "weight", None), torch.promote_types(dtype, torch.float32)
    if not isinstance(eps, float) or (stored is not None and stored.shape != (width,)):
        return None
    # The ramp reveals a norm that centres or groups its input. The small row reveals one that adds epsilon elsewhere.
    x = (torch.tensor([[1.0], [eps**0.5]]) * torch.linspace(-1, 3, width)).to(dtype)
    try:
        expected = module(x)
    except (RuntimeError, IndexError, ValueError):  # it needs an input of another shape
        return None
    if expected.shape != x.shape or expected.dtype != dtype:
        return None
    weights = [torch.ones(width, dtype=wide)] if stored is None else [stored.data.to(wide), stored.data.to(wide) + 1]

    def error(weight: Tensor) -> float:
        found = torch.rms_norm(x.to(wide), (width,), weight, eps)
        return float(((found - expected).norm(dim=1) / found.norm(dim=1)).nan_to_num(1).max())

    best = min(weights, key=error)
    return (best, eps) if error(best) <= NORM_TOLERANCES[dtype.itemsize] else None
