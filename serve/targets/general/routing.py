"""Sending the PyTorch calls in a family's code to our kernels, wherever PyTorch's result depends on the other rows.

That applies to matmuls and sums, whose order depends on the tensor's shape, and on a CPU to functions such as silu.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....kernels.interface import Kernels
from ....kernels.records import Linear

_PLAIN_FUNCTIONS = ("silu", "sigmoid", "tanh", "exp", "softplus", "log", "cos", "sin")


class Routing(TorchFunctionMode):
    """Intercepts PyTorch calls. A route has its function's signature, and returns None to leave the call to PyTorch."""

    def __init__(self, kernels: Kernels, linears: Mapping[int, Linear], dtype: torch.dtype) -> None:
        """Set up the routes. The keys of `linears` are the ids of the parameters that they were packed from."""
        super().__init__()
        self.kernels, self.linears, self.dtypes = kernels, linears, (dtype, torch.float32)
        self.routes: dict[str, Callable[..., Tensor | None]] = {"linear": self._linear, "addmm": self._addmm}
        self.routes["embedding"] = self._embedding
        if kernels.exact:
            self.routes |= {name: self._function(name) for name in _PLAIN_FUNCTIONS}
            self.routes |= {"gelu": self._gelu, "sum": self._sum, "mean": self._mean, "softmax": self._softmax}
            self.routes |= {"layer_norm": self._layer_norm}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, route = kwargs or {}, self.routes.get(getattr(function, "__name__", ""))
        is_routed = route and args and (args[0].dtype in self.dtypes or route == self._embedding)
        result = route(*args, **kwargs) if route and is_routed else None
        return function(*args, **kwargs) if result is None else result

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        packed = self.linears.get(id(weight))
        return None if packed is None else packed(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)

    def _embedding(self, tokens: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor | None:
        packed = self.linears.get(id(weight))
        return None if packed is None else packed.look_up(tokens.flatten()).view(*tokens.shape, -1)

    def _addmm(self, bias: Tensor, x: Tensor, weight: Tensor, **others: Any) -> Tensor | None:
        return self._linear(x, weight)

    def _function(self, name: str) -> Callable[..., Tensor | None]:
        def route(x: Tensor, *others: Any, **options: Any) -> Tensor | None:
            return None if others or any(options.values()) else self.kernels.activate(name, x)

        return route

    def _gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self.kernels.activate("gelu" if approximate == "none" else "gelu_tanh", x)

    def _row_sums(self, x: Tensor) -> Tensor:
        """Sum over the last dimension in float32, and keep that dimension."""
        return self.kernels.row_sum(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], 1)

    def _sum(self, x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
        if others or dim not in (-1, x.ndim - 1):
            return None
        sums = self._row_sums(x).to(x.dtype)
        return sums if keepdim else sums.squeeze(-1)

    def _mean(self, x: Tensor, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
        sums = self._sum(x.float(), dim, keepdim, **others)
        return None if sums is None else (sums / x.shape[-1]).to(x.dtype)

    def _softmax(self, x: Tensor, dim: Any = None, dtype: torch.dtype | None = None, **_: Any) -> Tensor | None:
        if dim not in (-1, x.ndim - 1):
            return None
        odds = self.kernels.activate("exp", x.float() - x.amax(-1, keepdim=True))
        return (odds / self._row_sums(odds)).to(dtype or x.dtype)

    def _layer_norm(
        self, x: Tensor, shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor | None:
        if len(shape) != 1:
            return None
        centred = x - self._row_sums(x) / x.shape[-1]
        scale = x.new_ones(x.shape[-1]) if weight is None else weight
        normed = self.kernels.add_norm(centred.reshape(-1, x.shape[-1]), None, scale, eps)[0].view(x.shape)
        return (normed if bias is None else normed + bias).to(x.dtype)
