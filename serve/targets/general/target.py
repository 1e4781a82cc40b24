"""The `Target` that runs a transformers model's own code.

The family's code runs on T sequences of one token, each with its own position. Tokens interact only in attention and
gated delta nets, which layers.py replaces. Experts, norms and linear layers run on the kernels too (layers.py and
routing.py). No family is known by name: inspection.py finds out what the model does, and check.py verifies each load.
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
from ....base.models.architecture import FINAL, Matrix, decoder_layers, is_experts, measure_output_scaling, text_decoder
from ....base.models.source import ModelSource
from ....base.models.weights import Weight
from ....kernels.interface import Kernels
from ....kernels.records import Linear
from ....kernels.rows import CausalRows, Rows
from ..families import context_limit
from ..precision import Precision
from ..protocol import Parts, run_from_start
from ..recurrence import Recurrence
from .check import Expected, HostReads, InexactOperations, first_difference, stream_in, stream_out
from .inspection import ModelTrace, Unsupported, as_rms_norm, choose_implementation
from .layers import (
    DeltaNet,
    ForwardPass,
    KernelNorm,
    OutputLayer,
    PackedExperts,
    current_pass,
    is_delta_net,
    kv_shape_for,
    paged_attention,
    recurrent_shape_of,
    run_experts,
)
from .routing import Routing

logger = logging.getLogger(__name__)


class GeneralTarget:
    @staticmethod
    def load(
        source: ModelSource, kernels: Kernels, precision: Precision, device: torch.device, max_positions: int
    ) -> GeneralTarget:
        model = source.load_unrounded(precision.weights)
        quantized = {id(matrix.parameter): record for matrix, record in source.quantize_matrices(model)}
        with _refusing(source.name):
            return GeneralTarget(source.name, model, quantized, kernels, precision, device, max_positions)

    def __init__(
        self,
        name: str,
        model: Any,
        quantized: dict[int, Weight],
        kernels: Kernels,
        precision: Precision,
        device: torch.device,
        max_positions: int,
    ) -> None:
        """Convert `model`, which must be on the CPU, in place.

        `quantized` holds the quantized records of some of its parameters, by the parameters' ids.
        """
        self.name, self.kernels, self.device, self.max_positions = name, kernels, device, max_positions
        self.decoder, self._quantized = text_decoder(model), quantized
        layers, output = decoder_layers(self.decoder), model.get_output_embeddings()
        assert layers is not None
        self.layers, self.num_layers = layers, len(layers)
        self.vocab_size, self.precision, self.dtype = len(output.weight), precision, precision.activations
        self._last_position = context_limit(self.decoder.config)[0] - 1

        choose_implementation(self.decoder, "attn", "eager")
        choose_implementation(self.decoder, "experts", "eager")
        self._expected = Expected.record(model, layers, self.vocab_size)
        self._input_scale, logit_scale, cap = measure_output_scaling(model, self.decoder)
        trace = ModelTrace(self.decoder, layers, device)
        if not trace.calls:
            raise Unsupported("no layer uses transformers' attention interface")
        self.calls, self.kv_shape = trace.calls, kv_shape_for(trace.calls)

        self._replace_norms(trace)
        linears = self._pack_linears(trace)
        experts = self._pack_experts()
        embedding = self.decoder.get_input_embeddings()
        self.hidden_size = embedding.weight.shape[1]
        output_linear = self._pack_vocabulary_layers(embedding, output, linears)
        self._keep_emptied_parameters(linears)
        self.decoder.to(device)
        if self.dtype != precision.weights:
            nn.Module.to(self.decoder, self.dtype)
        self._replace_token_mixers()
        self._add_taps()
        self._routing = Routing(kernels, linears, self.dtype)
        packed = linears.get(id(embedding.weight))
        self.embed: Callable[[Tensor], Tensor] = (
            functools.partial(torch.index_select, embedding.weight.data, 0) if packed is None else packed.look_up
        )
        self.logits: Callable[[Tensor], Tensor] = OutputLayer(kernels, output_linear, logit_scale, cap)
        # The start-up check needs one example of each kind of attention. Layers that differ only in sinks count as one.
        attentions = {(call.shape[:2], replace(call.shape.scoring, sinks=None)): call.shape for call in self.calls}
        self.parts = Parts(
            linears=[*self._linear_of_size.values(), output_linear],
            attentions=list(attentions.values()),
            experts=[experts[0].up, experts[0].down] if experts else [],
        )

    def _take(self, matrix: Matrix) -> Weight:
        """Move a weight out of the model and onto the device, so that no matrix is in memory twice for long."""
        weight = self._quantized.pop(id(matrix.parameter), matrix.weight).to(self.device)
        matrix.parameter.data = matrix.parameter.new_empty(0, dtype=self.dtype)
        return weight

    def _pack_linears(self, trace: ModelTrace) -> dict[int, Linear]:
        """Pack the decoder's linear layers, and return them by the ids of their parameters."""
        self._linear_of_size, linears = dict[torch.Size, Linear](), {}
        for key, (matrix, bias) in trace.linears.items():
            if matrix.parameter.dtype == self.precision.weights:  # some routers stay in float32
                weight = self._take(matrix)
                linears[key] = self.kernels.pack_linear(weight, _data(bias, self.device))
                self._linear_of_size[weight.shape] = linears[key]
        return linears

    def _pack_vocabulary_layers(self, embedding: Any, output: Any, linears: dict[int, Linear]) -> Linear:
        """Pack and return the output layer. A quantized embedding is packed too, and added to `linears`."""
        is_tied, is_quantized = embedding.weight is output.weight, id(embedding.weight) in self._quantized
        stays_in_use = is_tied and not is_quantized
        weight = output.weight.data.to(self.device) if stays_in_use else self._take(Matrix(output.weight, False))
        if stays_in_use and isinstance(weight, Tensor):
            output.weight.data = weight  # so that a GPU holds only one copy
        output_linear = self.kernels.pack_linear(weight, _data(output.bias, self.device), logits=True)
        if is_quantized:
            own = None if is_tied else self.kernels.pack_linear(self._take(Matrix(embedding.weight, False)))
            linears[id(embedding.weight)] = own or output_linear
        return output_linear

    def _keep_emptied_parameters(self, linears: dict[int, Linear]) -> None:
        """Make the packed parameters plain attributes, so that `to` keeps the ids by which `Routing` finds them."""
        for module in self.decoder.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if id(parameter) in linears:
                    delattr(module, name)
                    vars(module)[name] = parameter

    def _pack_experts(self) -> list[PackedExperts]:
        from transformers.integrations.moe import ExpertsInterface

        ExpertsInterface.register("drafthead", run_experts)
        choose_implementation(self.decoder, "experts", "drafthead")
        modules = [module for module in self.decoder.modules() if is_experts(module)]
        for module in modules:
            module.packed = PackedExperts(module, self.kernels, self._take)
        return [module.packed for module in modules]

    def _replace_norms(self, trace: ModelTrace) -> None:
        for module, width in trace.norm_widths.items():
            if found := as_rms_norm(module, width, self.precision.weights):
                weight, eps = found
                module.forward = KernelNorm(self.kernels, weight.to(self.device), eps)

    def _replace_token_mixers(self) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register("drafthead", paged_attention)  # no mask function has that name, so no mask is built
        choose_implementation(self.decoder, "attn", "drafthead")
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
        with _refusing(self.name):
            if difference := first_difference(self, self.layers, self._expected):
                raise UnservableError.because(self.name, difference)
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


def _data(parameter: Tensor | None, device: torch.device) -> Tensor | None:
    return None if parameter is None else parameter.data.to(device)


def _tap_input(tap: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _keep_if_tapped(tap, stream_in(args, kwargs))


def _tap_output(tap: int, _: nn.Module, __: Any, output: Any) -> None:
    _keep_if_tapped(tap, stream_out(output))


def _keep_if_tapped(tap: int, stream: Tensor) -> None:
    if tap in (forward := current_pass.get()).taps:
        forward.streams[tap] = stream.flatten(0, 1).clone()  # a layer may add to it in place
