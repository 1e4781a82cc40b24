"""The `Target` that runs a transformers model's own code.

The family's code runs on T sequences of one token, each with its own position. Tokens interact only in attention and
gated delta nets, which layers.py replaces. Experts, norms and linear layers run on the kernels too (layers.py and
routing.py). No family has to be known by name: inspection.py finds out what the model does, and check.py verifies each
load. fusions.py has faster replacements for the modules of a few common families.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ....base.errors import UnservableError, UserError, first_line, is_out_of_memory
from ....base.hardware import trim_heap
from ....base.models.architecture import (
    FINAL,
    all_matrices,
    decoder_layers,
    matrices,
    measure_output_scaling,
    text_decoder,
)
from ....base.models.deferred import UnreadLayers
from ....base.models.source import ModelSource
from ....base.models.weights import Weight
from ....kernels.interface import Kernels
from ....kernels.rows import CausalRows, Rows
from ..families import context_limit
from ..precision import Precision
from ..protocol import Parts, run_from_start
from ..recurrence import Recurrence
from .check import Expected, HostReads, InexactOperations, first_difference, stream_in, stream_out
from .fusions import FusedAttention
from .inspection import ModelTrace, Unsupported, without_kernel_packages
from .layers import (
    DeltaNet,
    ForwardPass,
    OutputLayer,
    choose_implementation,
    current_pass,
    is_delta_net,
    kv_shape_for,
    recurrent_shape_of,
    use_kernels,
)
from .packing import Packer
from .routing import Routing

logger = logging.getLogger(__name__)


class FusionError(UnservableError):
    """The model fails its check with the modules of fusions.py, and may pass without them."""


class GeneralTarget:
    @staticmethod
    def load(
        source: ModelSource,
        kernels: Kernels,
        precision: Precision,
        device: torch.device,
        max_positions: int,
        fuses: bool = True,
    ) -> GeneralTarget:
        """Load the model a layer at a time, if its format allows that."""
        model = source.load_deferred(precision.weights)
        unread, quantize = UnreadLayers(model), source.matrix_quantizer(model)
        pending = {matrix.parameter for matrix in matrices(decoder_layers(text_decoder(model)) or nn.ModuleList())}
        quantized = quantize(matrix for matrix in all_matrices(model) if matrix.parameter not in pending)

        def read_layer(layer: nn.Module) -> None:
            unread.read(layer)
            quantized.update(quantize(matrix for matrix in matrices(layer) if matrix.parameter in pending))
            pending.difference_update(layer.parameters())

        with _refusing(source.name):
            settings = (kernels, precision, device, max_positions)
            return GeneralTarget(source.name, model, quantized, *settings, fuses, read_layer)

    def __init__(
        self,
        name: str,
        model: Any,
        quantized: dict[int, Weight],
        kernels: Kernels,
        precision: Precision,
        device: torch.device,
        max_positions: int,
        fuses: bool = True,
        read_layer: Callable[[nn.Module], None] = lambda layer: None,
    ) -> None:
        """Convert `model`, which must be on the CPU, in place.

        `quantized` holds the quantized records of some of its parameters, by the parameters' ids. A layer's matrices
        and records need not be there until `read_layer` has been called for it.
        """
        self.name, self.kernels, self.device, self.max_positions = name, kernels, device, max_positions
        self.decoder = text_decoder(model)
        layers, output = decoder_layers(self.decoder), model.get_output_embeddings()
        assert layers is not None
        self.layers, self.num_layers = layers, len(layers)
        self.vocab_size, self.precision, self.dtype = len(output.weight), precision, precision.activations
        self._last_position = context_limit(self.decoder.config)[0] - 1

        # Neither the scaling nor the trace depends on the values of the layers' matrices.
        with without_kernel_packages(model):
            choose_implementation(self.decoder, "attn", "eager")
            choose_implementation(self.decoder, "experts", "eager")
            self._input_scale, logit_scale, cap = measure_output_scaling(model, self.decoder)
            trace = ModelTrace(self.decoder, layers, device)
            if not trace.calls:
                raise Unsupported("no layer uses transformers' attention interface")
            packer = Packer(trace, quantized, kernels, precision, device, fuses and not _share_weights(layers))
            self._expected = self._record_and_convert(model, packer, read_layer)
        self.calls, self.kv_shape, self._is_fused = trace.calls, kv_shape_for(trace.calls), bool(packer.fusions)

        embedding = self.decoder.get_input_embeddings()
        self.hidden_size = embedding.weight.shape[1]
        output_linear = packer.pack_vocabulary_layers(embedding, output)
        packer.convert(self.decoder)
        self._hook_into_transformers()
        self._add_taps()
        self._routing = Routing(kernels, packer.linears, self.dtype)
        packed = packer.linears.get(id(embedding.weight))
        self.embed: Callable[[Tensor], Tensor] = (
            functools.partial(torch.index_select, embedding.weight.data, 0) if packed is None else packed.look_up
        )
        self.logits: Callable[[Tensor], Tensor] = OutputLayer(kernels, output_linear, logit_scale, cap)
        # The start-up check needs one example of each kind of attention. Layers that differ only in sinks count as one.
        attentions = {(call.shape[:2], replace(call.shape.scoring, sinks=None)): call.shape for call in self.calls}
        self.parts = Parts(
            linears=[*packer.linear_of_size.values(), output_linear],
            attentions=list(attentions.values()),
            experts=[packer.experts[0].up, packer.experts[0].down] if packer.experts else [],
            qk_norm=next((each.qk_norm for each in packer.fusions if isinstance(each, FusedAttention)), None),
        )

    def _record_and_convert(self, model: Any, packer: Packer, read_layer: Callable[[nn.Module], None]) -> Expected:
        """Run the unmodified model once, for `check`. Read each layer just before it runs, and convert it after."""

        def convert(layer: nn.Module, *_: Any) -> None:
            packer.convert(layer)
            trim_heap()

        choose_implementation(self.decoder, "attn", "eager")
        is_sharing = _share_weights(self.layers)
        with contextlib.ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: read_layer(layer)))
                if not is_sharing:
                    hooks.enter_context(layer.register_forward_hook(convert))
            return Expected.record(model, self.layers, self.vocab_size)

    def _hook_into_transformers(self) -> None:
        use_kernels(self.decoder)
        nets = [module for module in self.decoder.modules() if is_delta_net(module)]
        self.recurrent_shape = recurrent_shape_of(nets) if nets else None
        for index, module in enumerate(nets):
            module.forward = DeltaNet(module, index, self.kernels)
        self.decoder.config.pad_token_id = None  # otherwise GPT-2 would search the tokens for it on the host
        for module in self.decoder.modules():
            # No rotary scaling changes its frequencies within the context limit, so none needs to read the positions.
            if kind := getattr(module, "rope_type", None):
                module.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"

    def _add_taps(self) -> None:
        for index, layer in enumerate(self.layers):
            layer.register_forward_pre_hook(functools.partial(_tap_input, index), with_kwargs=True)
        self.layers[-1].register_forward_hook(functools.partial(_tap_output, self.num_layers))

    def __call__(
        self, tokens: Tensor, rows: Rows, kv: Tensor, taps: Sequence[int] = (), recurrence: Recurrence | None = None
    ) -> tuple[Tensor, Tensor | None]:
        forward = ForwardPass(
            rows, self.kernels.plan_attention(rows), self.kernels, self.dtype, kv, recurrence, self.calls, taps
        )
        positions = rows.positions.clamp(0, self._last_position)  # drafts past the limit are discarded anyway
        previous = current_pass.set(forward)
        try:
            with self._routing:
                output = self.decoder(input_ids=tokens[:, None], position_ids=positions[:, None], use_cache=False)
        finally:
            current_pass.reset(previous)
        final = output[0].flatten(0, 1)
        hidden = forward.streams[FINAL] = final if self._input_scale == 1 else final * self._input_scale
        return hidden, torch.cat([forward.streams[tap] for tap in taps], -1) if taps else None

    def check(self) -> str | None:
        try:
            with _refusing(self.name):
                if difference := first_difference(self, self.layers, self._expected):
                    raise UnservableError.because(self.name, difference)
        except UnservableError as error:
            if not self._is_fused:
                raise
            raise FusionError(f"{self.name} differs from transformers' own model when its modules are fused") from error
        if not self.kernels.exact:
            return None
        tokens = self._expected.tokens[:2].to(self.device)
        rows = CausalRows.build(tokens.new_zeros(1, 1), [0], [2], 2)
        with InexactOperations() as operations, HostReads() as host_reads:
            run_from_start(self, tokens, rows, ())
        if host_reads.found:
            logger.warning("note: %s reads tensors on the host, so its rounds run eagerly, which is slower.", self.name)
            self.kernels = replace(self.kernels, capturable=False)
        return f"{self.name} runs {', '.join(sorted(operations.inexact))} in PyTorch" if operations.inexact else None


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Turn any error from a family's code into an `UnservableError`, since that code may fail in any way on a tree."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        cause = str(error) if isinstance(error, Unsupported) else f"its code fails on a tree ({first_line(error)})"
        raise UnservableError.because(name, f"{cause}.") from error


def _share_weights(layers: nn.ModuleList) -> bool:
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    return len(set(parameters)) < len(parameters)


def _tap_input(tap: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _keep_if_tapped(tap, stream_in(args, kwargs))


def _tap_output(tap: int, _: nn.Module, __: Any, output: Any) -> None:
    _keep_if_tapped(tap, stream_out(output))


def _keep_if_tapped(tap: int, stream: Tensor) -> None:
    if tap in (forward := current_pass.get()).taps:
        forward.streams[tap] = stream.flatten(0, 1).clone()  # a layer may add to it in place
