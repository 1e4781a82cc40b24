"""Finds and reads the multi-token prediction (MTP) layer that some models store beside their own weights.

transformers leaves these tensors out when it loads the model, so they are read from the checkpoint's files.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import find_folder, open_safetensors, shard_of_tensor
from .stored_weights import StoredWeights, open_stored_weights

SUPPORTED_MODELS = "Qwen3.5, Qwen3-Next, GLM-4.5 to 4.7, DeepSeek-V3 and MiMo"
_ASSISTANT_ADVICE = "Use lookup alone, or train a head for the model with train-head."


@dataclass(frozen=True)
class MtpLayout:
    """How a family stores its first MTP layer. In the names, {layers} is the number of the model's own layers."""

    prefix: str
    parts: Mapping[str, str]  # the start of a name in `MtpHead`, and what follows the prefix in a checkpoint
    count_key: str = "num_nextn_predict_layers"  # the key of the config that counts the MTP layers
    hidden_first: bool = False  # whether the projection takes the hidden state before the embedding
    attention: str = "full_attention"
    mlp: str = "sparse"  # this applies to families whose config has mlp_layer_types
    # Other engines look for the embedding and the output layer under these names.
    embedding: str = "model.embed_tokens.weight"
    output_layer: str = "lm_head.weight"


_QWEN = MtpLayout(
    "mtp.",
    {"enorm.": "pre_fc_norm_embedding.", "hnorm.": "pre_fc_norm_hidden.", "eh_proj.": "fc.", "norm.": "norm.",
     "layer.": "layers.0."},
)  # fmt: skip
_DEEPSEEK = MtpLayout(
    "model.layers.{layers}.",
    {"enorm.": "enorm.", "hnorm.": "hnorm.", "eh_proj.": "eh_proj.", "norm.": "shared_head.norm.", "layer.": ""},
    embedding="model.layers.{layers}.embed_tokens.weight",
    output_layer="model.layers.{layers}.shared_head.head.weight",
)
_MIMO = MtpLayout(
    "model.mtp_layers.0.",
    {"enorm.": "token_layernorm.", "hnorm.": "hidden_layernorm.", "eh_proj.": "input_proj.",
     "norm.": "final_layernorm.", "layer.": ""},
    hidden_first=True,
)  # fmt: skip
_MIMO_V2 = MtpLayout(
    "model.mtp.layers.0.",
    {"enorm.": "enorm.", "hnorm.": "hnorm.", "eh_proj.": "eh_proj.", "norm.": "final_layernorm.",
     "layer.post_attention_layernorm.": "pre_mlp_layernorm.", "layer.self_attn.sinks": "self_attn.attention_sink_bias",
     "layer.": ""},
    attention="sliding_attention",
    mlp="dense",
)  # fmt: skip
# The keys are the values of `family_of`.
LAYOUTS = {
    "qwen3_5_text": replace(_QWEN, count_key="mtp_num_hidden_layers"),
    "qwen3_5_moe_text": replace(_QWEN, count_key="mtp_num_hidden_layers"),
    "qwen3_next": _QWEN,
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "qwen2": _MIMO,
    "mimo_v2_flash": _MIMO_V2,
}
# These follow the prefix, but are no part of the first layer: copies of the model's own tensors, and further layers.
_OTHER_TENSORS = re.compile(r"(embed_tokens|lm_head|shared_head\.head|layers\.[1-9]\d*)\.|.*\.inv_freq$")


def family_of(model_type: str) -> str:
    """Return the `model_type` under which transformers has a model's text decoder. MiMo-7B's is Qwen2's."""
    return {"mimo": "qwen2", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}.get(model_type, model_type)


def refuse_assistant(name: str | Path, saved_config: Mapping[str, Any]) -> None:
    if re.fullmatch(r"gemma4\w*_(assistant|mtp)", str(saved_config.get("model_type"))):
        raise UserError(
            f"{name} is a Gemma 4 assistant, which drafthead does not support yet, because it drafts from the "
            f"target's own KV cache. {_ASSISTANT_ADVICE}"
        )


def layout_of(name: str, text_config: Any) -> MtpLayout:
    """Return the layout of the model's family, or refuse a family whose MTP layers are unknown."""
    family = family_of(text_config.model_type)
    if family.startswith("gemma4"):
        raise UserError(
            f"{name} has no MTP layer. Gemma 4 drafts with a separate assistant model, which drafthead does not "
            f"support yet. {_ASSISTANT_ADVICE}"
        )
    if family not in LAYOUTS:
        raise UserError(
            f"{name} is a {family} model, and has no MTP layer that drafthead runs. Those of {SUPPORTED_MODELS} are "
            "supported. Train a head of another kind for it, such as with train-head --head-type eagle3."
        )
    return LAYOUTS[family]


class StoredMtpLayer:
    """The place in one checkpoint where the MTP layer is, or would be. Only `weights` downloads any weights."""

    def __init__(self, name: str, folder: Path, text_config: Any) -> None:
        self.name, self.folder, self.text_config = name, folder, text_config
        self.layout = layout_of(name, text_config)
        self.prefix = self.numbered(self.layout.prefix)

    def numbered(self, name: str) -> str:
        return name.format(layers=self.text_config.num_hidden_layers)

    def stored_name(self, own_name: str) -> str:
        own, stored = next(pair for pair in self.layout.parts.items() if own_name.startswith(pair[0]))
        return self.prefix + stored + own_name.removeprefix(own)

    def own_name(self, stored_name: str) -> str:
        """Return a tensor's name in `MtpHead`. One that fits no part keeps its name, and is refused on loading."""
        rest = stored_name.removeprefix(self.prefix)
        names = (own + rest.removeprefix(part) for own, part in self.layout.parts.items() if rest.startswith(part))
        return next(names, stored_name)

    @cached_property
    def _file_of_tensor(self) -> dict[str, str]:
        """List the checkpoint's tensors. The list is empty if the folder has neither the weights nor their index."""
        whole = self.folder / "model.safetensors"
        files = {} if whole.exists() else shard_of_tensor(self.folder)
        # Some quantizers put the layer in a file of its own, which no index lists.
        for path in (whole, *sorted(self.folder.glob("*mtp*.safetensors"))):
            files |= dict.fromkeys(open_safetensors(path), path.name) if path.exists() else {}
        return files

    @property
    def is_listed(self) -> bool:
        return self.stored_name("eh_proj.weight") in self._file_of_tensor

    @property
    def exists(self) -> bool:
        """The tensors decide, since many fine-tunes drop them but keep the config's key. Without a list, that does."""
        is_declared = bool(getattr(self.text_config, self.layout.count_key, None))
        return self.is_listed if self._file_of_tensor else is_declared

    def check_exists(self) -> None:
        if not self.exists:
            raise self._missing()

    def _missing(self) -> UserError:
        return UserError(
            f"{self.name} has no MTP layer: its safetensors files lack {self.stored_name('eh_proj.weight')}. "
            "Fine-tuned and quantized copies often drop the layer. If the original model has one, name that model as "
            "the head, or as head.init_from. Otherwise train a head of another kind, such as --head-type eagle3."
        )

    def download_listing(self) -> None:
        """A model on the Hub that is a single file has no index, so that file is the only list of its tensors."""
        if not self._file_of_tensor:
            self.folder = find_folder(self.name, ["model.safetensors"])
            del self._file_of_tensor

    def weights(self, quantization: Mapping[str, Any]) -> StoredWeights:
        """Open the layer's tensors, under their stored names. Only the shards that hold them are downloaded."""
        self.download_listing()
        if not self.is_listed:
            raise self._missing()
        wanted = {
            name: file
            for name, file in self._file_of_tensor.items()
            if name.startswith(self.prefix) and not _OTHER_TENSORS.match(name.removeprefix(self.prefix))
        }
        files = sorted(set(wanted.values()))
        folder = find_folder(self.name, files)
        opened = {name: tensor for file in files for name, tensor in open_safetensors(folder / file).items()}
        return open_stored_weights(self.name, {name: opened[name] for name in wanted if name in opened}, quantization)
