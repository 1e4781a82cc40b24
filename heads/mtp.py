"""Multi-token prediction (MTP): the draft layer that some models ship with.

The row at position t joins the embedding of token t + 1 and the target's final hidden state at t, and passes them
through one decoder layer of the target's own family. The target's output layer turns the normalised result into the
logits of token t + 2. Each further draft step takes that normalised result in place of the target's state.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import UserError, first_line
from ..base.models.mtp import LAYOUTS, family_of, layout_of
from .config import HeadConfig
from .modules import Head

# Maps rotated queries, keys and values [B, heads, T, D], the scale of their scores and any sinks [heads] to the
# attention's output [B, T, heads, D].
RotatedAttention = Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor]
_IMPLEMENTATION = "drafthead_mtp"
# These keys of a model's config describe its checkpoint, or name a local folder.
_NOT_ABOUT_LAYERS = ("auto_map", "quantization_config", "torch_dtype", "name_or_path", "base_model_name_or_path")


@dataclass(frozen=True, kw_only=True)
class MtpConfig(HeadConfig):
    head_type = "mtp"

    layer: dict[str, Any]  # the transformers config of a model that has only this layer
    hidden_first: bool = False  # whether the projection takes the hidden state before the embedding

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(family := self.layer.get("model_type"), str) or family not in LAYOUTS:
            raise UserError(f"the model_type of its layer is {family!r}, and must be one of {', '.join(LAYOUTS)}.")
        if self.layer.get("hidden_size") != self.hidden_size or self.draft_vocab_size or self.target_hidden_size:
            raise UserError("an MTP layer must have the target's hidden_size, and no draft_vocab_size.")

    def layer_config(self) -> Any:
        from transformers import AutoConfig

        try:
            return AutoConfig.for_model(**copy.deepcopy(self.layer))
        except Exception as error:  # a config's validators raise many kinds of error
            raise UserError(f"transformers refuses the settings of its layer: {first_line(error)}") from error

    @property
    def layer_window(self) -> int:
        """Return the number of rows that a row attends to, including itself, or 0 if it attends to all."""
        return self.layer["sliding_window"] if self.layer.get("layer_types") == ["sliding_attention"] else 0

    def misfit(self, target: Any) -> str | None:
        family, own = family_of(target.model_type), self.layer["model_type"]
        return None if family == own else f"is the MTP layer of a {own} model, but the target is a {family} model"


def mtp_settings(target: Any, name: str = "the target") -> dict[str, Any]:
    """Return the fields that `MtpConfig` adds, for the MTP layer of a model with this transformers config."""
    from transformers import PreTrainedConfig

    layout, left_out = layout_of(name, target), {*PreTrainedConfig().to_dict(), *_NOT_ABOUT_LAYERS}
    layer = {key: value for key, value in target.to_dict().items() if key not in left_out}
    # A family chooses the kind of each layer by its index, so these make layer 0 of the kind that the MTP layer is.
    by_index = {
        "num_hidden_layers": 1, "layer_types": [layout.attention], "mlp_layer_types": [layout.mlp],
        "first_k_dense_replace": 0, "mlp_only_layers": [], "decoder_sparse_step": 1,
    }  # fmt: skip
    layer |= {key: value for key, value in by_index.items() if key in layer}
    layer["model_type"] = family_of(target.model_type)
    return {"layer": json.loads(json.dumps(layer)), "hidden_first": layout.hidden_first}


class MtpHead(Head):
    """The layer and the norms are the family's own modules, so Qwen's norms scale by 1 + weight as in the target."""

    config: MtpConfig

    def __init__(self, config: MtpConfig) -> None:
        from transformers import MODEL_MAPPING, AttentionInterface
        from transformers.integrations.moe import ExpertsInterface

        super().__init__(config)
        family = self._family_config = config.layer_config()
        with torch.device("meta"):
            model = MODEL_MAPPING[type(family)](config.layer_config())
        AttentionInterface.register(_IMPLEMENTATION, _given_attention)
        ExpertsInterface.register(_IMPLEMENTATION, _run_experts)
        family._attn_implementation = family._experts_implementation = _IMPLEMENTATION

        hidden, self._rotary_class = config.hidden_size, type(model.rotary_emb)
        self.enorm, self.hnorm, self.norm = (type(model.norm)(hidden, eps=family.rms_norm_eps) for _ in range(3))
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        self.layer = type(model.layers[0])(family, 0)
        for name, parameter in self.layer.named_parameters():
            if parameter.ndim > 1 or name.endswith("sinks"):  # the family leaves some of these uninitialised
                nn.init.normal_(parameter, std=0.02)

    def rotary_table(self, length: int) -> Tensor:
        """Return the family's float32 cosines and sines [2, length, rotated channels], on the CPU.

        The head keeps no rotary module, whose frequencies would be rounded whenever the head is cast to 16 bits.
        """
        family = self._family_config
        layer_type = [kind for kind in getattr(family, "layer_types", None) or () if kind in family.rope_parameters]
        with torch.device("cpu"):
            return torch.cat(self._rotary_class(family)(torch.zeros(1), torch.arange(length)[None], *layer_type))

    def forward(self, embedding: Tensor, state: Tensor, angles: Tensor, **options: Any) -> Tensor:
        """Run one draft step on `embedding` and `state` [B, T, H]. `angles` [2, B, T, _] come from `rotary_table`.

        The result is both the output layer's input and the next step's state. In training, `options` hold `attend`,
        a `RotatedAttention`. The engine replaces the layer's attention with its own.
        """
        halves = self.enorm(embedding), self.hnorm(state)
        stream = self.eh_proj(torch.cat(halves[::-1] if self.config.hidden_first else halves, -1)).to(state.dtype)
        options.setdefault("attention_mask", None)
        return self.norm(self.layer(stream, position_embeddings=angles.unbind(), **options))


def _given_attention(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, attend: RotatedAttention, **options: Any
) -> tuple[Tensor, None]:
    return attend(queries, keys, values, options["scaling"], options.get("s_aux")), None


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Run each expert on its tokens, as an implementation of transformers' `ExpertsInterface`.

    transformers' own loop indexes the stacked weights, so its backward pass builds a whole stack's gradient per expert.
    """
    chosen, order = top_k_index.flatten().sort(stable=True)
    counts = chosen.bincount(minlength=len(experts.down_proj)).tolist()
    per_pair = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
    by_expert = zip(per_pair[order].split(counts), experts.gate_up_proj.unbind(), experts.down_proj.unbind())
    outputs = torch.cat([experts._apply_gate(rows @ up.T) @ down.T for rows, up, down in by_expert])
    weighted = outputs[order.argsort()].unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)
