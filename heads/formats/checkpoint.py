"""Saves heads in our own format, and loads heads in any format.

Loading is strict: a tensor that is missing, unknown or of the wrong shape is an error.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...base.errors import UserError, first_line
from ...base.files import SHARD_INDEX, atomic, find_folder, open_safetensors, read_json, read_tensors, write_json
from ...base.models.gguf.file import is_gguf
from ...base.models.mtp import refuse_assistant
from ...base.models.source import ModelSource
from ..config import HeadConfig, LayeredConfig
from ..modules import Head, Probe, build_head
from ..rotary import ROPE_TYPES, check_rope_values, rotary_table
from . import dflash, eagle, medusa, mtp, speculators
from .card import FACTS_FILE, own_commands, read_facts, write_card
from .published import read_target, refuse_whole_model

WEIGHT_FILES = ("model.safetensors", "medusa_lm_head.safetensors", "pytorch_model.bin", "medusa_lm_head.pt")


def save_head(head: Head, folder: str | Path) -> None:
    """Save the head in our own format. A head that is already in `folder` is replaced, but other files never are."""
    _refuse_to_replace_other_files(Path(folder))
    config = head.config
    with atomic(Path(folder)) as partial:
        write_folder(partial, config.to_json(), stored_tensors(head))
        write_card(partial, config, head.facts, "drafthead", config.target, own_commands(".", config))
    if not head.facts:  # remove any facts left by the head that it replaced
        (Path(folder).expanduser() / FACTS_FILE).unlink(missing_ok=True)


def stored_tensors(head: Head) -> dict[str, Tensor]:
    probe = {} if head.probe is None else vars(head.probe)
    return dict(head.state_dict()) | {f"probe.{name}": tensor for name, tensor in probe.items()}


def _refuse_to_replace_other_files(folder: Path) -> None:
    resolved = Path(os.path.realpath(folder.expanduser()))
    if (resolved / "config.json").exists() and read_json(resolved / "config.json").get("format") == "drafthead":
        return
    for name in ("config.json", "model.safetensors", "README.md", FACTS_FILE):
        if (resolved / name).exists():
            raise UserError(f"{folder} holds a {name} that is not a head's. Save the head in another folder.")


def write_folder(folder: Path, config: dict, tensors: dict[str, Tensor]) -> None:
    write_json(folder / "config.json", config)
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)  # safetensors creates it owner-only


def load_head(
    name: str | Path,
    *,
    taps: Sequence[int] | None = None,
    rope_theta: float | None = None,
    target: ModelSource | None = None,
) -> Head:
    """Load a head from a folder or the Hub, in drafthead's format or a published one.

    `taps` and `rope_theta` replace the head's own settings. They are for checkpoints whose config differs from what
    they were trained with. The name of a model stands for its MTP layer, and so does "mtp" for that of `target`.
    """
    if target is not None and mtp.means_native_head(name):
        return _load_mtp_layer(target, taps, rope_theta)
    folder = _find_head(name)
    saved = read_json(folder / "config.json")
    is_ours = saved.get("format") == "drafthead"
    if not is_ours and (model := mtp.open_if_it_holds_a_layer(name, saved)):
        return _load_mtp_layer(model, taps, rope_theta)
    if not is_ours:
        with _errors_naming(name), _published_config_errors():
            _check_supported(saved)
    tensors = _read_weights(name)
    with _errors_naming(name):
        if is_ours:
            config = HeadConfig.from_json(saved)
        else:
            with _published_config_errors():
                config, tensors = _read_published(saved, tensors, taps)
        config = _with_overrides(config, taps, rope_theta)
        if isinstance(config, LayeredConfig):
            _check_rotary(config)
        head = assemble(config, tensors)
    head.facts = read_facts(folder)
    return head


def _load_mtp_layer(model: ModelSource, taps: Sequence[int] | None, rope_theta: float | None) -> Head:
    config, tensors = mtp.read(model)
    with _errors_naming(f"the MTP layer of {model.name}"):
        head = assemble(_with_overrides(config, taps, rope_theta), tensors)
    head.facts = read_facts(model.folder)
    return head


def _check_supported(saved: dict[str, Any]) -> None:
    """Refuse a published head whose config alone shows that it is unsupported, before its weights download."""
    if speculators.matches(saved):
        speculators.check_supported(saved)
    elif dflash.matches(saved):
        dflash.check_supported(saved)


def _read_published(
    saved: dict[str, Any], tensors: dict[str, Tensor], taps: Sequence[int] | None
) -> tuple[HeadConfig, dict[str, Tensor]]:
    """Convert a published head to our config and tensor names. Unknown tensors are left for `assemble` to refuse."""
    for layout in (speculators, dflash, medusa):
        if layout.matches(saved):
            return layout.read(saved, tensors, taps)
    return eagle.read(saved, tensors, taps)  # EAGLE-1 has no key that identifies it


@contextmanager
def _errors_naming(name: str | Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name} cannot be loaded: {error}") from error


@contextmanager
def _published_config_errors() -> Iterator[None]:
    """Turn the exceptions that a malformed config causes into errors for the user."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"it lacks {error.args[0]}, which its layout requires.") from error
    except UserError:
        raise
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"a value in config.json is not of the kind its layout has ({first_line(error)}).") from error


def _with_overrides(config: HeadConfig, taps: Sequence[int] | None, rope_theta: float | None) -> HeadConfig:
    if taps is not None:
        config = replace(config, taps=list(taps))
    if rope_theta is None:
        return config
    if not isinstance(config, LayeredConfig):
        raise UserError(f"a head of type {config.head_type} has no rope_theta.")
    if not rope_theta > 0:
        raise UserError("rope_theta must be positive.")
    return replace(config, rope_parameters=config.rope_parameters | {"rope_theta": float(rope_theta)})


def _check_rotary(config: LayeredConfig) -> None:
    """Refuse invalid rotary settings. A type that only other engines run is accepted, so the head can be exported."""
    rope = config.rope_parameters
    check_rope_values(rope)
    if rope["rope_type"] in ROPE_TYPES and rope.get("partial_rotary_factor", 1.0) == 1.0:
        rotary_table(rope, config.head_dim, config.max_position_embeddings, length=1)


def recorded_target(name: str | Path) -> str:
    """Return the target that a head names, without loading its weights."""
    saved = read_json(_find_head(name) / "config.json")
    target = saved.get("target") if saved.get("format") == "drafthead" else read_target(saved)
    if not target:
        raise UserError(f"{name} does not record its target. Name it with --target MODEL.")
    return str(target)


def is_head(name: str | Path) -> bool:
    """Return whether `name` is a head in any layout, and not a whole model or an adapter. This downloads no weights."""
    if is_gguf(str(name)):
        return False
    if mtp.means_native_head(name):
        return True
    folder = find_folder(name, ["config.json", "adapter_config.json"])
    if (folder / "adapter_config.json").exists():
        return False
    if not (folder / "config.json").exists():
        return True  # The head's loader gives the best message about what is missing.
    saved = read_json(folder / "config.json")
    refuse_assistant(name, saved)
    if saved.get("format") == "drafthead" or saved.get(mtp.EXPORT_KEY):
        return True
    with _errors_naming(name), _published_config_errors():
        if any(layout.matches(saved) for layout in (speculators, dflash, medusa, eagle)):
            return True
    # An EAGLE-1 head has the config of a model, usually with one layer. Only the tensors tell them apart.
    if not (folder / "model.safetensors").exists():
        return saved.get("num_hidden_layers") == 1 and not (folder / SHARD_INDEX).exists()
    return bool({"fc.weight", "model.fc.weight"} & set(open_safetensors(folder / "model.safetensors").keys()))


def assemble(config: HeadConfig, tensors: dict[str, Tensor]) -> Head:
    """Build a frozen head from its tensors, which must be exactly those that the config calls for."""
    with torch.device("meta"):
        head = build_head(config)
    expected = head.state_dict()
    probe_names = [f"probe.{item.name}" for item in fields(Probe)]
    has_probe = any(name in tensors for name in probe_names)
    problems = _mismatches(tensors, expected, also_expected=probe_names if has_probe else [])
    if problems:
        more = f" (and {len(problems) - 4} more)" if len(problems) > 4 else ""
        raise UserError(
            f"{'; '.join(problems[:4])}{more}. The weights do not match config.json. Get a fresh copy; if that fails "
            "too, it is a variant that drafthead does not implement."
        )
    head.load_state_dict({name: tensors[name] for name in expected}, assign=True)
    ids = head.token_ids
    if ids is not None and (ids.min() < 0 or (config.vocab_size is not None and ids.max() >= config.vocab_size)):
        raise UserError(f"its draft vocabulary maps to ids outside the target's {config.vocab_size} tokens.")
    if has_probe:
        head.probe = Probe(*(tensors[name] for name in probe_names))
    return head.eval().requires_grad_(False)


def _mismatches(tensors: dict[str, Tensor], expected: dict[str, Tensor], also_expected: list[str]) -> list[str]:
    names = {*expected, *also_expected}
    problems = [f"tensor {name} is missing" for name in sorted(names - tensors.keys())]
    problems += [f"tensor {name} is unknown" for name in sorted(tensors.keys() - names)]
    for name, like in expected.items():
        tensor = tensors.get(name, like)
        if tensor.shape != like.shape:
            problems.append(f"tensor {name} has shape {list(tensor.shape)} instead of {list(like.shape)}")
        elif tensor.is_floating_point() != like.is_floating_point():
            problems.append(f"tensor {name} has type {tensor.dtype}")
    return problems


def _find_head(name: str | Path) -> Path:
    """Return the head's folder. For a head on the Hub, this downloads only its config and training facts."""
    if mtp.means_native_head(name):
        raise UserError(f"the head {name} is the target's own MTP layer, so name the target with --target MODEL.")
    folder = find_folder(name, ["config.json", FACTS_FILE])
    if (folder / "config.json").exists():
        refuse_assistant(name, read_json(folder / "config.json"))
    if not (folder / "config.json").exists() and (folder / "head/config.json").exists():
        raise UserError(f"{name} is a training run. Its head is {folder / 'head'}.")
    return folder


def _read_weights(name: str | Path) -> dict[str, Tensor]:
    for file in WEIGHT_FILES:
        index = f"{file}.index.json"
        folder = find_folder(name, [file, index])
        if (folder / file).exists():
            return read_tensors(folder / file)
        if (folder / index).exists():
            return _read_shards(name, folder / index)
    raise UserError(f"{name} has no weights: none of {', '.join(WEIGHT_FILES)}. Copy or export the head again.")


def _read_shards(name: str | Path, index: Path) -> dict[str, Tensor]:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise UserError(f"{index} has no weight_map. Copy or download it again.")
    for shard in shard_of.values():
        if not isinstance(shard, str) or not re.fullmatch(r"[^/]+\.(safetensors|bin|pt)", shard):
            raise UserError(f"{index} names {shard!r}, which is not a weights file beside it. Get a fresh copy.")
    with _errors_naming(name):
        refuse_whole_model(shard_of)  # before its shards download
    shards = sorted(set(shard_of.values()))
    folder = find_folder(name, shards)
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        if not (folder / shard).exists():
            raise UserError(f"{name} lacks its shard {shard}. Copy or download it again.")
        part = read_tensors(folder / shard)
        if repeated := part.keys() & tensors.keys():
            raise UserError(f"{name} has tensor {min(repeated)} in two shards. Copy or download it again.")
        tensors |= part
    return tensors
