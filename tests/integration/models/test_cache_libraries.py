"""`cache_outputs` with Hugging Face's models, peft, Lightning, torchvision and the compiler."""

import copy
import re

import accelerate
import bitsandbytes
import lightning
import numpy as np
import peft
import pytest
import timm
import torch
import transformers
from support.cached import Function, assert_right, backbone, cached, warns_once
from support.device_counts import counting
from support.scripts import run_example
from torch import nn
from torch.testing import assert_close
from torchvision.models import feature_extraction, resnet

import freezable.lightning
from freezable import cache_outputs, freeze, train_only
from freezable.transformers import FreezeCallback, trim_backward

SIZES = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2}
IDS = torch.randint(20, (6, 5), generator=torch.Generator().manual_seed(0))
MASK = torch.ones(6, 5, dtype=torch.long).tril(1)


def bert():
    return freeze(transformers.BertModel(transformers.BertConfig(**SIZES)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_dict": False},
        {"output_hidden_states": True},
        {"position_ids": torch.arange(5).flip(0)[None]},
    ],
)
def test_an_encoder_with_keywords_and_masks(options):
    plain, cache = copy.deepcopy(model := bert()), cache_outputs(model)
    for rows, mask in [([0, 1, 2, 5], MASK), ([5, 0], MASK), ([2, 3], MASK), ([0, 1], 1 - MASK)]:
        batch = {"input_ids": IDS[rows], "attention_mask": mask[rows], **options}
        output, expected = model(**batch), plain(**batch)
        assert_close(output, expected)
        assert type(output) is type(expected)
        assert_close(getattr(output, "__dict__", {}), getattr(expected, "__dict__", {}))
        assert output[0] is getattr(output, "last_hidden_state", output[0])
    assert cache.hits == 3


def test_the_config_counts_and_the_hooks_that_transformers_leaves_do_not():
    model = bert()
    cache = cache_outputs(model)
    model(IDS)
    model.config.output_hidden_states = True
    assert len(model(IDS).hidden_states) == 3
    model.config.output_hidden_states = False
    assert model(IDS).hidden_states is None
    assert cache.hits == 6


def test_a_model_above_still_collects_the_hidden_states():
    model = bert()
    cache, expected = cache_outputs(model.encoder), model(IDS).last_hidden_state
    model.config.output_hidden_states = True
    for _ in range(3):
        assert len(model(IDS).hidden_states) == 3
    model.config.output_hidden_states = False
    assert_close(model(IDS).last_hidden_state, expected)
    assert cache.hits == 6


def test_embeddings_that_are_marked_for_checkpointing():
    model = bert()
    cache = cache_outputs(model)
    model(IDS)
    model.enable_input_require_grads()
    with torch.no_grad():
        model(IDS), model(IDS)
    assert model(IDS)[0].requires_grad
    assert cache.hits == 6


def test_a_trimmed_backward_pass_lets_a_marked_model_hit():
    model = bert()
    model.enable_input_require_grads()
    cache = cache_outputs(model)
    with trim_backward(model):
        assert_close(model(IDS), model(IDS))
    assert model(IDS)[0].requires_grad
    assert cache.hits == 6


def test_a_language_model_as_a_teacher():
    model, cache = cached(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)))
    with warns_once("use_cache=False"):
        expected = model(IDS).logits
    for _ in range(2):
        assert_close(model(IDS, use_cache=False).logits, expected)
    assert cache.hits == 6


def test_every_switch_of_an_adapter():
    config = peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False)
    model = peft.get_peft_model(bert(), config)
    model.add_adapter("other", copy.copy(config))
    plain = copy.deepcopy(freeze(model))
    cache = cache_outputs(model.get_base_model())

    def outputs(model):
        found = [model(IDS)[0]]
        with model.disable_adapter():
            found.append(model(IDS)[0])
        model.set_adapter("other")
        found.append(model(IDS)[0])
        model.set_adapter("default")
        return found

    for _ in range(2):
        assert_close(outputs(model), outputs(plain))
    assert cache.hits == 18
    names = ["other", "__base__", "default"] * 2
    cache.remove()
    cache_outputs(model.get_base_model())
    model(IDS)
    with warns_once("forward hook"):  # with which peft hands the names to its layers
        assert_close(model(IDS, adapter_names=names), plain(IDS, adapter_names=names))


class Teacher(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = backbone()

    def forward(self, x):
        return self.body(x)


class Probe(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.teacher, self.head, self.losses = freeze(Teacher()), nn.Linear(8, 1), []

    def training_step(self, x):
        self.losses.append((loss := self.head(self.teacher(x)).square().mean()).item())
        return loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_with_its_validation_loop():
    def fit(use_cache):
        model = Probe()
        cache = use_cache and cache_outputs(model.teacher)
        off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", **dict.fromkeys(off, False))
        data = [torch.utils.data.DataLoader(torch.randn(n, 4), 4, n > 6) for n in (10, 6)]
        trainer.fit(model, *data)
        return model.losses, cache

    (ours, cache), (theirs, _) = fit(True), fit(False)
    assert ours == pytest.approx(theirs, abs=1e-6)
    assert cache.misses == 16


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("is_direct", [True, False])
def test_a_forward_that_reads_the_trainer(is_direct):
    class Direct(Teacher):
        def forward(self, x):
            return self.body(x) / (1 + self.current_epoch)

    class Indirect(Teacher):
        @property
        def temperature(self):
            return 1 + self.current_epoch

        def forward(self, x):
            return self.body(x) / self.temperature

    (module, cache), x = cached(Direct() if is_direct else Indirect()), torch.randn(2, 4)
    module.trainer = lightning.Trainer(accelerator="cpu", logger=False)
    for module.trainer.fit_loop.epoch_progress.current.completed in (0, 0, 1):
        assert_right(module, x)
    assert cache.hits == 2


def test_numpys_arrays_count_and_so_do_its_random_numbers():
    module, cache = cached(Function(lambda m, x: x * m.table[500], table=np.ones(2000)))
    module(IDS), module(IDS)
    module.table[500] = 2
    assert_close(module(IDS), IDS * 2.0)
    module.function = lambda _, x: x + 0 * np.random.rand()
    with warns_once("draws random numbers"):
        module(IDS), module(IDS)
    assert cache.hits == 6


def test_a_feature_extractor_of_torchvision():
    block = resnet.BasicBlock(3, 3)
    extractor = feature_extraction.create_feature_extractor(block, ["bn2"])
    (module, cache), images = cached(extractor), torch.randn(3, 3, 4, 4)
    assert_close(module(images), module(images))
    assert cache.hits == 3


@pytest.mark.parametrize("cached_first", [False, True])
def test_under_the_compiler_it_is_right(cached_first):
    model = freeze(nn.Sequential(backbone(), nn.Linear(8, 1)), "0")
    plain, x = copy.deepcopy(model), torch.randn(4, 4)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    if not cached_first:
        compiled(x)
    cache = cache_outputs(model[0])
    for _ in range(2):
        assert_close([model(x), compiled(x), model(x)], [plain(x)] * 3)
        for each in (model, plain):
            each[0][0].bias.data += 1
    assert cache.hits == 8


def test_an_export_has_the_module_and_not_its_outputs():
    (module, _), x = cached(backbone()), torch.randn(4, 4)
    module(x)
    assert_close(torch.export.export(module, (x,)).module()(x + 1), module(x + 1))


def test_a_forward_that_accelerate_has_wrapped():
    (module, cache), x = cached(backbone()), torch.randn(4, 4)
    module.forward = accelerate.utils.convert_outputs_to_fp32(torch.autocast("cpu")(module.forward))
    expected = module(x)
    assert_close(module(x), expected)
    assert cache.hits == 4


@pytest.mark.slow
def test_the_example():
    output = run_example("cached_backbone.py")
    assert re.search(r"epoch 0: 0 hits, 500 misses(?s:.*)epoch 2: 1000 hits, 500 misses", output)


@pytest.mark.slow
def test_the_benchmark_runs():
    output = run_example("benchmarks/cache.py", "--quick")
    assert len(re.findall(r"\d\.\d+x", output)) >= 8


def test_trainers_count_of_labels_does_not_defeat_it():
    config = transformers.LlamaConfig(use_cache=False, **SIZES)
    plain = copy.deepcopy(model := freeze(transformers.LlamaForCausalLM(config), "model"))
    cache = cache_outputs(model.model)
    for count in torch.tensor([7, 11]):
        batch = {"input_ids": IDS, "labels": IDS, "num_items_in_batch": count}
        assert_close(model(**batch).loss, plain(**batch).loss)
    assert cache.hits == len(IDS)


def test_a_users_module_may_read_that_count():
    module, _ = cached(Function(lambda _, x, num_items_in_batch: x / num_items_in_batch))
    for count in (7, 11):
        assert_close(module(IDS, num_items_in_batch=count), IDS / count)


def padded(rows, extra=0):
    lengths = torch.tensor([2, 4, 3, 5, 1, 4])[rows, None]
    mask = (torch.arange(lengths.max() + extra) < lengths).long()
    ids = nn.functional.pad(IDS[rows] % 19 + 1, (0, extra))[:, : mask.shape[1]] * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": torch.tensor(rows) % 2}


def classifier(name, **options):
    options |= {"num_hidden_layers": 3, "pad_token_id": 0, "use_cache": False}
    config = transformers.AutoConfig.for_model(name, **SIZES | options, initializer_range=0.3)
    return transformers.AutoModelForSequenceClassification.from_config(config)


def assert_same_steps(model, batches, layers, top, **options):
    """Train the last of the layers, and all that follows, with and without a cache."""
    names = [name for name, _ in model.named_parameters()]
    first = min(i for i, name in enumerate(names) if name.startswith(top))
    plain = copy.deepcopy(train_only(model.train(), names[first:]))
    cache, results = cache_outputs(model, layers=layers, **options), []
    for one in (model, plain):
        torch.manual_seed(0)
        optimizer, losses = torch.optim.SGD(one.parameters(), 0.01), []
        for batch in batches:
            losses.append(one(**batch)[0].mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append([losses, one.state_dict()])
    assert_close(*results)
    return plain, cache


TEXTS = [padded([0, 1, 2]), padded([3, 4, 0]), padded([2, 4], 2), padded([1, 5]), padded([3])]


@pytest.mark.parametrize(
    ("name", "layers"),
    [("bert", "bert.encoder.layer"), ("llama", "model.layers"), ("gpt2", "transformer.h")],
)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_top_of_a_text_model_with_dynamic_padding(name, layers, attention):
    model = classifier(name, attn_implementation=attention, embd_pdrop=0)
    plain, cache = assert_same_steps(model, TEXTS, layers, top=f"{layers}.2", mask="attention_mask")
    assert (cache.hits, cache.misses) == (5, 6)
    batch, used = TEXTS[1], TEXTS[1]["attention_mask"].bool()
    for _ in range(2):
        ours, theirs = (m.eval()(**batch, output_hidden_states=True) for m in (model, plain))
        assert_close(*([state[used] for state in one.hidden_states] for one in (ours, theirs)))
    assert cache.hits == 8


def test_attention_maps_and_keys_of_the_lower_layers_are_never_left_out():
    config = transformers.LlamaConfig(**SIZES, attn_implementation="eager")
    plain = copy.deepcopy(model := freeze(transformers.LlamaForCausalLM(config)))
    cache_outputs(model, layers="model.layers")
    maps, text = {"use_cache": False, "output_attentions": True}, {"max_new_tokens": 3}
    with warns_once("leaves behind"):
        for _ in range(2):
            assert_close(model(IDS, **maps), plain(IDS, **maps))
            ours, theirs = (one(IDS).past_key_values.layers for one in (model, plain))
            assert_close([layer.keys for layer in ours], [layer.keys for layer in theirs])
    with warns_once("DynamicCache"):
        assert_close(model.generate(IDS, **text), plain.generate(IDS, **text))


def test_convbert_reads_its_padding():
    model, layers = classifier("convbert", embedding_size=8), "convbert.encoder.layer"
    with warns_once("without its padding"):
        assert_same_steps(model, TEXTS, layers, top=f"{layers}.2", mask="attention_mask")


def test_the_top_of_a_vision_transformer_and_of_a_resnet():
    images = torch.randn(5, 3, 8, 8)
    batches = [images[rows] for rows in ([0, 1, 2], [3, 0, 4], [4, 2])]
    model = timm.models.VisionTransformer(8, 4, num_classes=2, embed_dim=8, depth=3, num_heads=2)
    _, cache = assert_same_steps(model, [{"x": x} for x in batches], "blocks", top="blocks.2")
    assert cache.hits == 3
    model = timm.models.ResNet(timm.models.resnet.BasicBlock, [1] * 4, channels=[8] * 4)
    layers = "layer1, layer2, layer3, layer4"
    _, cache = assert_same_steps(model, [{"x": x} for x in batches], layers, top="layer4")
    assert cache.hits == 3


def test_each_ablation_of_a_head_has_its_own_outputs(monkeypatch):
    def attend(*args, **kwargs):
        output, weights = transformers.AttentionInterface()["sdpa"](*args, **kwargs)
        return output.index_fill(2, torch.tensor(head), 0), weights

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "ablated", attend)
    model = bert()
    model.set_attn_implementation("ablated")
    cache = cache_outputs(model)
    for head in (0, 1, 0, 1):  # noqa: B007
        assert_right(model, IDS)
    assert cache.hits == 12


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_layers(bits):
    if bits == 8:
        layer = bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=6.0)
    else:
        layer = bitsandbytes.nn.Linear4bit(64, 64)
    (module, cache), x = cached(nn.Sequential(layer.to("cpu"))), torch.randn(4, 64).half()
    assert_close(module(x), module(x))
    assert cache.hits == 4


STAGES = {
    0: "classifier, bert.pooler, bert.encoder.layer.2",
    2: "classifier, bert.encoder.layer[1:]",
}


def test_stages_under_trainer(tmp_path):
    def fit(use_cache):
        torch.manual_seed(0)
        model = classifier("bert")
        cache = use_cache and cache_outputs(
            model, layers="bert.encoder.layer", mask="attention_mask"
        )
        options = {"per_device_train_batch_size": 2, "num_train_epochs": 4, "optim": "sgd"}
        options |= {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
        callbacks = [FreezeCallback(STAGES, unit="epoch")]
        transformers.Trainer(model, arguments, padded, range(6), callbacks=callbacks).train()
        return model.state_dict(), cache

    (ours, cache), (theirs, _) = fit(True), fit(False)
    assert_close(ours, theirs)
    assert (cache.hits, cache.misses) == (12, 12)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_stages_under_lightning():
    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(use_cache):
        torch.manual_seed(0)
        task = Task()
        task.model = model = classifier("bert")
        cache = use_cache and cache_outputs(
            model, layers="bert.encoder.layer", mask="attention_mask"
        )
        off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        stages = {0: "model.bert.encoder.layer.2", 2: "model.bert.encoder.layer[1:]"}
        options = {
            "callbacks": freezable.lightning.FreezeCallback(stages, unit="epoch"),
            "accelerator": "cpu",
        }
        trainer = lightning.Trainer(max_epochs=4, **options, **dict.fromkeys(off, False))
        trainer.fit(task, torch.utils.data.DataLoader(range(6), 2, True, collate_fn=padded))
        return model.state_dict(), cache

    (ours, cache), (theirs, _) = fit(True), fit(False)
    assert_close(ours, theirs)
    assert (cache.hits, cache.misses) == (12, 12)


def test_a_compiled_part_inside_it_stays_compiled():
    runs = []
    body = freeze(backbone())
    body.compile(backend=lambda graph, _: lambda *args: runs.append(1) or graph(*args))
    (module, cache), x = cached(Function(lambda m, x: m.body(x), body=body)), torch.randn(4, 4)
    assert_close(module(x), module(x))
    runs.clear()
    module(x + 1)
    assert (cache.hits, len(runs)) == (4, 1)


def with_answers(batch):
    first = torch.zeros_like(batch["labels"])
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    return inputs | {"start_positions": first, "end_positions": first}


def for_a_language_model(batch, *, is_left):
    ids, mask = (batch[name].flip([1] * is_left) for name in ("input_ids", "attention_mask"))
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}


def language_model():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **SIZES))


def test_question_answering_reads_its_padding():
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**SIZES))
    batches, layers = [with_answers(batch) for batch in TEXTS], "bert.encoder.layer"
    with warns_once("reads its outputs at masked positions"):
        assert_same_steps(model, batches, layers, top=f"{layers}.1", mask="attention_mask")


def test_question_answering_that_is_evaluated_before_it_trains():
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**SIZES))
    plain = copy.deepcopy(train_only(model, "qa_outputs"))
    cache_outputs(model, layers="bert.encoder.layer", mask="attention_mask")
    with torch.no_grad():
        for batch in map(with_answers, TEXTS):
            assert_close(model(**batch), plain(**batch))


def test_a_language_model_reads_padding_on_its_left():
    batches = [for_a_language_model(batch, is_left=True) for batch in TEXTS]
    with warns_once("reads its outputs at masked positions"):
        assert_same_steps(
            language_model(), batches, "model.layers", top="model.layers.1", mask="attention_mask"
        )


def test_a_language_model_skips_padding_on_its_right():
    batches = [for_a_language_model(batch, is_left=False) for batch in TEXTS]
    _, cache = assert_same_steps(
        language_model(), batches, "model.layers", top="model.layers.1", mask="attention_mask"
    )
    assert cache.hits == 5


@pytest.mark.parametrize(
    ("mask", "reason"),
    [("attention_mask", "at masked positions"), ("decoder_attention_mask", "without its padding")],
)
def test_barts_decoder_with_sources_and_targets_of_one_padded_length(mask, reason):
    sizes = {"vocab_size": 20, "d_model": 8, "encoder_layers": 1, "decoder_layers": 2}
    sizes |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
    sizes |= {f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")}
    config = transformers.BartConfig(**sizes, dropout=0.0, use_cache=False, init_std=0.3)
    model = transformers.BartForConditionalGeneration(config)
    lengths = torch.tensor([[3, 4, 6, 5], [2, 7, 4, 8]])  # some targets outlast their sources
    is_token = torch.arange(8) < lengths[..., None]
    sources, targets = torch.randint(3, 20, (2, 4, 8)).where(is_token, 1)
    batches = [
        {
            "input_ids": sources[rows],
            "attention_mask": (sources[rows] != 1).long(),
            "decoder_attention_mask": (targets[rows] != 1).long(),
            "labels": targets[rows].where(targets[rows] != 1, -100),
        }
        for rows in ([0, 1, 2], [3, 0], [1, 2], [3, 1])
    ]
    plain = copy.deepcopy(train_only(model, "model.decoder.layers.1"))
    cache_outputs(model, layers="model.decoder.layers", mask=mask)
    with warns_once(reason):
        for batch in batches:
            loss = model(**batch).loss
            assert_close(loss, plain(**batch).loss)
            loss.backward()


@pytest.mark.parametrize("options", [{}, {"mask": "attention_mask"}])
def test_the_kernels_and_waits_of_a_hit_on_a_deep_encoder(options, simulated):
    config = transformers.BertConfig(**SIZES | {"num_hidden_layers": 12})
    plain = copy.deepcopy(model := freeze(transformers.BertModel(config).to(simulated)))
    cache = cache_outputs(model, **options)
    batch = {"input_ids": IDS.to(simulated), "attention_mask": MASK.to(simulated)}
    with torch.no_grad():
        model(**batch)
        with counting() as uncached:
            expected = plain(**batch)
        with counting() as hit:
            output = model(**batch)
    assert_close(output.pooler_output, expected.pooler_output)
    assert cache.hits == len(IDS)
    assert len(hit.kernels) <= 1.3 * len(uncached.kernels)
    assert len(hit.waits) <= 3
