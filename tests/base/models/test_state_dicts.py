"""On every route, each tensor of a checkpoint is used once or refused by name, and no file is mapped."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from families import make_family
from gguf_files import write_gguf
from rigs import engine
from safetensors.torch import load_file, save_file
from tiny import make_target
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedModel

from drafthead.base.models.opening import open_model
from drafthead.heads import UserError

ROUTES = {
    "fused": engine,
    "general": lambda name: engine(name, model_impl="transformers"),
    "transformers": lambda name: open_model(name).load_transformers(torch.float32),
}
on_every_route = pytest.mark.parametrize("load", ROUTES.values(), ids=ROUTES)


def edit_tensors(path, change):
    save_file({name: x.clone() for name, x in change(load_file(path)).items()}, path)


def with_tensor(target, folder, name):
    shutil.copytree(target, folder)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | {name: torch.ones(40)})
    return folder


def weights(name):
    return open_model(name).load_transformers(torch.float32).state_dict()


@on_every_route
@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp.up_proj.weight_scale", "model.layers.9.input_layernorm.weight", "norm.weight"]
)
def test_a_tensor_that_would_be_dropped_is_refused(target, tmp_path, load, name):
    with pytest.raises(UserError, match=name):
        load(with_tensor(target, tmp_path / "model", name))


def test_tensors_can_be_checked_without_reading_them(target, tmp_path):
    open_model(target).check_tensors(torch.float32)
    with pytest.raises(UserError, match=r"v_head\.weight"):
        open_model(with_tensor(target, tmp_path / "model", "v_head.weight")).check_tensors(torch.float32)


@on_every_route
@pytest.mark.parametrize("name", ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.norm.weight"])
def test_a_tensor_that_takes_no_part_in_generation_is_allowed(target, tmp_path, load, name):
    load(with_tensor(target, tmp_path / "model", name))


@on_every_route
def test_a_tensor_in_two_shards_is_refused(target, tmp_path, load):
    folder = Path(shutil.copytree(target, tmp_path / "model"))
    names = load_file((folder / "model.safetensors").rename(folder / "a.safetensors"))
    save_file({"model.norm.weight": torch.ones(40)}, folder / "b.safetensors")
    shards = dict.fromkeys(names, "a.safetensors") | {"model.norm.weight": "b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(UserError, match=r"model\.norm\.weight both in"):
        load(folder)


@on_every_route
def test_a_gguf_tensor_that_would_be_dropped_is_refused(target, tmp_path, load):
    name = write_gguf(target, tmp_path / "model.gguf", more_tensors={"blk.0.attn_q_norm.weight": np.ones(12, "f")})
    with pytest.raises(UserError, match="q_norm"):
        load(name)


@pytest.fixture
def adapter(target, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(target), settings).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def rename(adapter, old, new):
    def change(tensors):
        return {name.replace(old, new, 1): x for name, x in tensors.items() if new or old not in name}

    edit_tensors(adapter / "adapter_model.safetensors", change)


def test_an_adapter_saved_from_a_wrapped_model_is_applied(target, adapter):
    expected = weights(adapter)
    rename(adapter, "base_model.model.", "base_model.model._orig_mod.")
    rename(adapter, ".self_attn.", "._checkpoint_wrapped_module.self_attn.")
    assert_close(weights(adapter), expected, atol=0, rtol=0)
    assert not all(x.equal(expected[name]) for name, x in weights(target).items())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("model.layers", "language_model.layers", r"has tensor .*language_model\.layers\.0"),
        ("1.self_attn.v_proj", "1.self_attn.k_proj", r"has tensor .*k_proj\.lora_A\.weight"),
        ("1.self_attn.v_proj.lora_B", "", r"lacks tensor .*1\.self_attn\.v_proj\.lora_B\.weight"),
    ],
)
def test_an_adapter_whose_tensors_do_not_match_is_refused(adapter, old, new, cause):
    rename(adapter, old, new)
    with pytest.raises(UserError, match=cause):
        engine(adapter)


def test_an_adapter_beside_a_whole_model_is_refused(target, adapter):
    shutil.copytree(target, adapter, dirs_exist_ok=True)
    with pytest.raises(UserError, match="both a whole model and an adapter"):
        open_model(adapter)
    (adapter / "adapter_model.safetensors").unlink()
    assert open_model(adapter).adapter is None


def test_a_gguf_file_of_transformers_newer_loader_gives_its_weights(tmp_path):
    """This architecture takes the other of transformers' two ways to read GGUF files."""
    layers = {"layer_types": ["full_attention"] * 3, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": True}
    folder = make_family(tmp_path / "model", "lfm2", rms_norm_eps=1e-5, **layers)
    metadata = {"lfm2.attention.head_count_kv": [2, 2, 2], "lfm2.shortconv.l_cache": 3}
    name = write_gguf(folder, tmp_path / "model.gguf", metadata=metadata)
    assert_close(weights(name), weights(folder), atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", ["safetensors", "bin", "gguf", "adapter"])
def test_transformers_never_maps_a_models_files(adapter, tmp_path, monkeypatch, kind):
    """A mapped file that is cut short kills the process. transformers has all files open when it loads the tensors."""
    name = folder = Path(make_target(tmp_path / "model"))
    if kind == "bin":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    elif kind == "gguf":
        name = write_gguf(folder, tmp_path / "only.gguf")
    elif kind == "adapter":
        name = adapter

    def mapped():
        return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line}

    before, during, finalize = mapped(), [], PreTrainedModel._finalize_model_loading

    def watch(*args):
        during.append(mapped())
        return finalize(*args)

    monkeypatch.setattr(PreTrainedModel, "_finalize_model_loading", staticmethod(watch))
    model = open_model(name).load_transformers(torch.float32)
    assert (during[0] - before, mapped() - before, model.config.vocab_size > 0) == (set(), set(), True)


@pytest.mark.parametrize("change", ["cut short", "overwritten"])
@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_file_that_changes_during_a_load_is_reported(tmp_path, kind, change):
    name = folder = make_target(tmp_path / "model")
    path = Path(folder, "model.safetensors")
    if kind == "gguf":
        name = path = Path(write_gguf(folder, tmp_path / "model.gguf"))
    source = open_model(name)
    readers = source.weights(torch.float32)
    path.write_bytes(b"" if change == "cut short" else bytes(path.stat().st_size))
    for load in (readers["model.norm.weight"], lambda: source.load_transformers(torch.float32)):
        with pytest.raises(UserError, match="changed while it was being read"):
            load()
