"""Any model that transformers or peft loads must load here too, with the same tokenizer and the same logits."""

import io
import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import peft
import pytest
import tokenizers
import torch
from rigs import engine
from safetensors.torch import load_file, save_file
from tiny import CHATML, EOS, VOCAB, make_head, make_target
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Split
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from drafthead.base.models.source import ModelSource
from drafthead.heads import UserError, load_head
from drafthead.heads.formats.checkpoint import save_head
from drafthead.serve import SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def overwrite_with_zeros(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def test_loaded_weights_do_not_depend_on_their_files(tmp_path):
    folder = Path(make_target(tmp_path / "target", generation={"eos_token_id": 7}))
    save_head(make_head(), tmp_path / "head")
    fingerprint, source = ModelSource(folder).fingerprint, ModelSource(folder)
    loaded = {
        "engine": {name: read() for name, read in source.weights(torch.float32).items()},
        "transformers": source.load_transformers(torch.float32).state_dict(),
        "head": load_head(tmp_path / "head").state_dict(),
    }
    expected = {kind: {name: x.clone() for name, x in tensors.items()} for kind, tensors in loaded.items()}
    for path in tmp_path.glob("*/model.safetensors"):
        overwrite_with_zeros(path)
    (folder / "generation_config.json").unlink()
    assert_close(loaded, expected, atol=0, rtol=0)
    assert (source.fingerprint, source.generation_config) == (fingerprint, {"eos_token_id": 7})


@pytest.mark.parametrize(
    ("generation", "config", "expected"),
    [
        ({"eos_token_id": 0}, 5, {0, EOS}),
        ({"eos_token_id": [7, 8]}, 5, {7, 8, EOS}),
        ({}, 5, {5, EOS}),
        ({}, None, {EOS}),
    ],
)
def test_replies_stop_on_the_tokenizers_eos_too(tmp_path, generation, config, expected):
    target = make_target(tmp_path, generation=generation, eos_token_id=config)
    assert ModelSource(target).eos_token_ids == expected
    (reply,) = engine(target).generate("a", SamplingParams(temperature=0, max_tokens=9, logit_bias={EOS: 100}))
    assert (reply.finish_reason, reply.token_ids) == ("stop", [EOS])


@pytest.mark.parametrize("variant", ["layers alone", "shards by other names"])
def test_checkpoints_that_transformers_loads(tmp_path, variant):
    target = make_target(tmp_path / "plain", tie_word_embeddings=True)
    folder = Path(shutil.copytree(target, tmp_path / "variant"))
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if variant == "layers alone":
        save_file({name.removeprefix("model."): x for name, x in tensors.items()}, folder / "model.safetensors")
    else:
        save_file(tensors, folder / "part-0.safetensors")
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "part-0.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert engine(folder).generate("a", GREEDY) == engine(target).generate("a", GREEDY)


@pytest.fixture
def cache_offline(tmp_path, monkeypatch):
    """Provide a function that puts a model in an empty, offline Hub cache, and returns its folder there."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(name, folder):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
        return repository

    return put


def test_a_partly_cached_model_loads_offline(target, cache_offline):
    trees = pytest.importorskip("huggingface_hub._tree_cache", reason="older clients never call a cache incomplete")
    repository = cache_offline("someone/model", target)
    names = [*(path.name for path in Path(target).iterdir()), "onnx/config.json", "trainer_state.json"]
    trees.write_tree_cache(str(repository), "a" * 40, {name: trees.TreeCacheEntry(1, "b" * 40) for name in names})
    with pytest.raises(OSError, match="incomplete"):
        huggingface_hub.snapshot_download("someone/model", allow_patterns=["*.json"])
    assert engine("someone/model").generate("a", GREEDY) == engine(target).generate("a", GREEDY)


def test_a_hub_models_tokenizer_is_loaded_by_name(target, cache_offline):
    """transformers knows from this name that the config's tokenizer class is wrong, and would drop whitespace."""
    name = "deepseek-ai/deepseek-coder-tiny"
    edit_json(
        next(cache_offline(name, target).glob("snapshots/*/tokenizer_config.json")), tokenizer_class="LlamaTokenizer"
    )
    tokenizer = ModelSource(name).tokenizer
    assert tokenizer.name_or_path == name
    assert tokenizer.decode(tokenizer.encode("a  b\n c", add_special_tokens=False)) == "a  b\n c"


def test_mistral_commons_backend_is_declined(target):
    """If mistral-common is installed, transformers uses it by default for any model with a tekken.json."""
    with mock.patch.object(AutoTokenizer, "from_pretrained", wraps=AutoTokenizer.from_pretrained) as load:
        assert ModelSource(target).tokenizer.chat_template == CHATML
    assert load.call_args.kwargs["mistral_format"] is False


def test_a_lone_sentencepiece_model_is_a_tokenizer(tmp_path):
    import sentencepiece

    make_target(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat"]), model_writer=model, model_type="bpe", vocab_size=20
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("the cat")
    assert ModelSource(tmp_path).tokenizer.encode("the cat", add_special_tokens=False) == expected


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_chat_template_is_found(tmp_path, file):
    make_target(tmp_path)
    (tmp_path / file).write_text(json.dumps({"chat_template": "{{ 'of the processor' }}"}))
    assert ModelSource(tmp_path).tokenizer.chat_template == CHATML
    (tmp_path / "chat_template.jinja").unlink()
    assert ModelSource(tmp_path).tokenizer.chat_template == "{{ 'of the processor' }}"


@pytest.mark.parametrize(("start", "pieces"), [("<s>", ["'", "Ti"]), ("<|begin_of_text|>", ["'T", "i"])])
def test_only_mistrals_own_tokenizer_gets_its_pattern_mended(tmp_path, start, pieces):
    """transformers looks only at vocabularies of over 100,000 tokens, in folders that its release 4 wrote."""
    names = [start, "</s>", "'", "T", "i", "'T", "Ti", *map(str, range(100_000))]
    backend = tokenizers.Tokenizer(BPE({name: at for at, name in enumerate(names)}, [("T", "i"), ("'", "T")]))
    contractions_first = Split(tokenizers.Regex(r"'[sStT]|\p{L}+|."), "isolated")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([contractions_first, ByteLevel(False, use_regex=False)])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
    assert ModelSource(tmp_path).tokenizer.tokenize("'Ti") == pieces


def test_mistrals_own_format_is_named(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    with pytest.raises(UserError, match="own format"):
        ModelSource(tmp_path)


ADAPTERS = {
    "new tokens": ({"modules_to_save": ["embed_tokens", "lm_head"]}, {"added": 5}),
    "new tokens, saved on resizing": ({}, {"added": 5}),
    "new tokens, trained alone": ({"trainable_token_indices": [VOCAB, VOCAB + 1]}, {"added": 2, "tied": True}),
    "tied embedding": ({"target_modules": ["embed_tokens", "v_proj"]}, {"tied": True}),
    "tied output layer": ({"target_modules": ["lm_head"]}, {"tied": True}),
    "saved output layer": ({"modules_to_save": ["lm_head"]}, {"tied": True}),
    "repeated layers": ({"layer_replication": [(0, 2), (1, 3)]}, {}),
    "dora": ({"use_dora": True}, {}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_pefts_logits(tmp_path, name):
    settings, base = ADAPTERS[name]
    model = AutoModelForCausalLM.from_pretrained(make_target(tmp_path / "base", tie_word_embeddings="tied" in base))
    size = VOCAB + base.get("added", 0)
    model.resize_token_embeddings(size, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": ["v_proj"]} | settings)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    adapted.save_pretrained(tmp_path / "adapter")

    prompt, source = torch.tensor([[5, size - 1, 6]]), ModelSource(tmp_path / "adapter")
    assert (source.config.vocab_size, source.config.num_hidden_layers) == (size, len(model.model.layers))
    assert_close(source.load_transformers(torch.float32)(prompt).logits, adapted(prompt).logits, atol=1e-4, rtol=1e-4)
    (reply,) = engine(tmp_path / "adapter").generate(prompt.tolist(), GREEDY)
    text = torch.tensor([prompt[0].tolist() + reply.token_ids])
    assert reply.token_ids == adapted(text).logits[0, 2:-1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING adapter"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"r": 3}, "peft cannot merge.*lora_A"),
        ({"base_model_name_or_path": "."}, "names itself"),
    ],
)
def test_an_adapter_that_cannot_merge_is_reported(target, tmp_path, monkeypatch, changes, cause):
    model = ModelSource(target).load_transformers(torch.float32)
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"])).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=cause):
        engine(tmp_path)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "llama3", "rope_theta": 1e4},
        {"rope_type": "linear", "rope_theta": 1e4, "factor": 0},
        {"rope_type": "yarn", "rope_theta": 1e4},
        {"rope_type": "yarn", "rope_theta": 1e4, "factor": "4"},
        {"rope_type": "default", "rope_theta": "1e4"},
    ],
)
def test_incomplete_rotary_settings_are_reported(target, tmp_path, rope):
    save_head(make_head(rope_parameters=rope), tmp_path / "head")
    with pytest.raises(UserError, match=r"factor|rope_theta"):
        load_head(tmp_path / "head")
    edit_json(Path(shutil.copytree(target, tmp_path / "target"), "config.json"), rope_parameters=rope)
    with pytest.raises(UserError, match=r"factor|rope_theta"):
        engine(tmp_path / "target")
