"""`trim_backward` against stock transformers: the same bits, from fewer layers."""

import copy
import pickle
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from support.architectures import BUILDERS
from support.scripts import run_example
from support.trimmed_backward import (
    HOOKS_RUN_INSIDE,
    assert_same,
    checkpointed,
    language_loss,
    layers_run,
    llama,
    marked,
    scenario,
    step,
    watch_backward,
    with_hand_flags,
)
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import checkpoint

from freezable import (
    FreezableError,
    as_frozen,
    cache_outputs,
    freeze,
    train_only,
    verify,
)
from freezable.transformers import FreezeCallback, trim_backward

LAST = "model.layers.2"
either_kind = pytest.mark.parametrize("reentrant", [False, True])
each_visible_kind = pytest.mark.parametrize(
    "reentrant", [False] if HOOKS_RUN_INSIDE else [False, True]
)
either_way = pytest.mark.parametrize("by", [train_only, with_hand_flags])
IDS = torch.arange(3, 19).view(2, 8)

#: An architecture, what trains in it, and the layers that then need a backward pass.
CASES = [
    ("llama", "model.layers.1", ["model.layers.1"]),
    ("llama", "lm_head", []),
    ("llama", "model.embed_tokens", ["model.layers.0", "model.layers.1"]),
    ("gpt2", "transformer.h.1", ["transformer.h.1"]),
    ("mixtral", "model.layers.1", ["model.layers.1"]),
    ("bert", "bert.encoder.layer.1", ["bert.encoder.layer.1"]),
    ("bart", "model.decoder.layers.0", ["model.decoder.layers.0"]),
    ("t5", "decoder.block.1", ["decoder.block.1"]),
    ("t5", "encoder.block.1", ["encoder.block.1", "decoder.block.0", "decoder.block.1"]),
    ("llava", "model.language_model.layers.1", ["model.language_model.layers.1"]),
    ("llava", "model.multi_modal_projector", [f"model.language_model.layers.{i}" for i in (0, 1)]),
    ("clip", "vision_model.encoder.layers.1", ["vision_model.encoder.layers.1"]),
    ("hf vit", "classifier", []),
    ("whisper", "model.decoder.layers.0", ["model.decoder.layers.0"]),
    ("wav2vec2", "wav2vec2.encoder.layers.1", ["wav2vec2.encoder.layers.1"]),
]


def build(name):
    torch.manual_seed(0)
    model, losses = BUILDERS[name]()
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "layerdrop"):
            module.config.layerdrop = 0.0

    def seeded(model):
        np.random.seed(0)  # for wav2vec 2.0's masks
        return losses(model)

    return model, seeded


def is_in_full(name, by, reentrant):
    """Whether every needless layer is left out. The gradients are the same bits in any case."""
    if by is with_hand_flags:  # in training mode, these two mark a tensor in their own code
        return name not in ("t5", "wav2vec2") and not (reentrant and HOOKS_RUN_INSIDE)
    # Under a reentrant checkpoint, T5 hands a marked position bias from layer to layer.
    return not (name == "t5" and reentrant)


@either_kind
@either_way
@pytest.mark.parametrize(("name", "trained", "needed"), CASES, ids=lambda value: str(value)[:30])
def test_architectures(name, trained, needed, by, reentrant):
    model, losses = build(name)
    marked(checkpointed(by(model, trained), reentrant))
    ran = layers_run(model, losses)
    assert ran == set(needed) if is_in_full(name, by, reentrant) else ran >= set(needed)


@either_kind
@either_way
@pytest.mark.parametrize("padded", [False, True])
def test_t5_keeps_its_attention_kernels(padded, by, reentrant):
    """Without dropout, torch picks the kernel by whether the position bias needs a gradient."""
    sizes = {"vocab_size": 32, "d_model": 16, "d_ff": 8, "d_kv": 8, "num_heads": 2, "num_layers": 3}
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )
    tokens = torch.randint(3, 31, (2, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [5 if padded else 8]])).long()
    checkpointed(by(model, "decoder.block.2"), reentrant)
    ran = layers_run(model, lambda model: {"loss": model(tokens, mask, labels=tokens).loss})
    assert "encoder.block.0" not in ran or (reentrant and HOOKS_RUN_INSIDE)
    assert ran == {"decoder.block.2"} or not is_in_full("t5", by, reentrant)


@either_kind
def test_trimming_follows_flags_and_later_calls_to_checkpoint(reentrant):
    model, stock = llama(), checkpointed(llama(), reentrant)
    with trim_backward(model):
        for count, stage in enumerate(["lm_head", LAST, "model.layers[1:]", "*"]):
            ours, ran = step(checkpointed(train_only(model, stage), reentrant))
            assert_same(ours, step(train_only(stock, stage))[0])
            assert len(ran) == count
        with as_frozen(model, exclude=LAST):
            assert step(model)[1] == {LAST}


@either_kind
def test_a_caller_who_embeds_by_hand_gets_that_gradient(reentrant):
    model = checkpointed(train_only(llama(), LAST), reentrant)

    def gradient():
        embedded = model.get_input_embeddings()(IDS).requires_grad_()
        model(inputs_embeds=embedded, labels=IDS).loss.backward()
        return embedded.grad

    stock = gradient()
    with trim_backward(model):
        assert torch.equal(gradient(), stock)


def test_a_hook_on_the_embeddings_gets_the_gradient_that_it_asks_for():
    model, outputs = checkpointed(train_only(llama(), LAST)), []
    model.model.embed_tokens.register_forward_hook(
        lambda m, x, y: outputs.append(y.requires_grad_())
    )
    layers_run(model)
    assert torch.equal(outputs[0].grad, outputs[1].grad)


@either_kind
def test_modules_that_are_replaced_afterwards_get_their_gradients(reentrant):
    def gradients(prepare):
        prepare(model := llama())
        model.set_input_embeddings(nn.Embedding(32, 16))
        model.model.layers[1] = copy.deepcopy(model.model.layers[1])
        return step(checkpointed(train_only(model, "model.layers.1"), reentrant))[0]

    assert_same(gradients(trim_backward), gradients(lambda _: None))


@either_kind
@pytest.mark.parametrize("trim_first", [False, True])
def test_lora_on_the_last_layer(trim_first, reentrant):
    def adapted(model):
        config = peft.LoraConfig(
            target_modules=["q_proj", "v_proj"], layers_to_transform=[2], init_lora_weights=False
        )
        return checkpointed(peft.get_peft_model(checkpointed(model), config), reentrant)

    stock, model = adapted(llama()), llama()
    if trim_first:
        trim_backward(model)
    model = adapted(model)
    if not trim_first:
        trim_backward(model)
    ours, ran = step(model)
    assert_same(ours, step(stock)[0])
    assert len(ran) == (3 if reentrant and HOOKS_RUN_INSIDE else 1)


@either_kind
@pytest.mark.parametrize(
    ("name", "keyword"), [("llama", "inputs_embeds"), ("clip", "pixel_values")]
)
def test_a_callers_own_input_gets_its_gradient(name, keyword, reentrant):
    model = checkpointed(build(name)[0].requires_grad_(False), reentrant)
    x = torch.randn((2, 8, 16) if name == "llama" else (2, 3, 32, 32), requires_grad=True)
    others = {"input_ids": torch.randint(3, 31, (2, 8))} if name == "clip" else {}

    def gradient():
        x.grad = None
        model(**{keyword: x}, **others)[0].sum().backward()
        return x.grad

    stock = gradient()
    with trim_backward(model):
        assert torch.equal(gradient(), stock)


@pytest.mark.parametrize(("name", "reentrant"), [("llama", False), ("llama", True), ("t5", False)])
def test_a_tensor_that_a_hook_brings_into_a_frozen_layer_gets_its_gradient(name, reentrant):
    (model, losses), vector = build(name), torch.zeros(16, requires_grad=True)
    checkpointed(with_hand_flags(model, "lm_head"), reentrant)
    part = model.get_submodule(
        "model.layers.0.mlp" if name == "llama" else "encoder.block.0.layer.1"
    )
    part.register_forward_hook(lambda module, args, output: output + vector)
    step(model, losses)
    stock, vector.grad = vector.grad, None
    with trim_backward(model):
        step(model, losses)
    assert torch.equal(vector.grad, stock)


def test_a_batch_that_uses_nothing_that_trains_can_still_run_backward():
    model = checkpointed(train_only(build("llava")[0], "model.multi_modal_projector"))
    stock, _ = step(model)
    with trim_backward(model):
        assert step(model) == (stock, set())


def test_unused_trainable_weights_leave_the_logits_a_graph_in_an_uncalled_container():
    model = checkpointed(train_only(build("llava")[0], "model.multi_modal_projector"))
    ids = torch.tensor([[3, 4, 5]])
    with trim_backward(nn.ModuleList([model])):
        output = model(input_ids=ids, labels=ids)
    assert output.loss.requires_grad
    assert output.logits.requires_grad


@pytest.mark.parametrize(
    "output",
    [
        lambda m, ids: m(input_ids=ids, output_hidden_states=True).hidden_states[-1],
        lambda m, ids: m.lm_head(m.model(input_ids=ids).last_hidden_state),
        lambda m, ids: m(input_ids=ids, labels=ids, return_dict=False)[1],
    ],
)
def test_unused_trainable_weights_leave_the_inner_models_output_a_graph(output):
    model = checkpointed(train_only(build("llava")[0], "model.multi_modal_projector"))
    with trim_backward(model):
        assert output(model, torch.tensor([[3, 4, 5]])).requires_grad


@pytest.mark.parametrize("encoder_drop", [0.0, 1.0])
def test_a_loss_whose_decoder_layers_were_all_dropped_can_run_backward(encoder_drop):
    model, losses = build("bart")
    checkpointed(train_only(model, "model.encoder.layers.0", eval=False))
    model.model.encoder.layerdrop, model.model.decoder.layerdrop = encoder_drop, 1.0
    with trim_backward(model):
        assert sum(losses(model).values()).requires_grad


@either_kind
def test_a_layer_that_peft_copies_afterwards_gets_its_gradients(reentrant):
    def gradients(prepare):
        prepare(model := checkpointed(llama(), reentrant))
        config = peft.LoraConfig(target_modules=f"{LAST}.*q_proj", modules_to_save=["layers.1"])
        return step(peft.get_peft_model(model, config))[0]

    assert_same(gradients(trim_backward), gradients(lambda _: None))


def test_a_frozen_output_that_a_head_has_saved_is_left_alone():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    model = checkpointed(train_only(hf.BertModel(hf.BertConfig(**sizes)), "pooler"))
    with trim_backward(model):
        output = model(torch.tensor([[3, 4, 5]]))
    output.pooler_output.sum().backward()
    assert model.pooler.dense.weight.grad.any()


class Direct(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=True)


@pytest.mark.parametrize(
    "wrap",
    [
        Direct,
        partial(wrappers.checkpoint_wrapper, checkpoint_fn=checkpoint, use_reentrant=True),
        wrappers.checkpoint_wrapper,
    ],
)
def test_a_checkpoint_of_another_kind_gets_its_gradients(wrap):
    model = train_only(llama(), f"{LAST}.mlp")
    model.model.layers[2].mlp = wrap(model.model.layers[2].mlp)
    model.enable_input_require_grads()
    assert layers_run(model) == {LAST}


def test_a_foreign_checkpoint_that_is_added_after_the_call_gets_its_gradients():
    def gradients(prepare):
        prepare(model := train_only(llama(), f"{LAST}.mlp"))
        model.model.layers[2].mlp = Direct(model.model.layers[2].mlp)
        model.enable_input_require_grads()
        return step(model)[0]

    assert_same(gradients(trim_backward), gradients(lambda _: None))


@pytest.mark.parametrize("index", [0, 1, -1])
def test_a_foreign_checkpoint_on_any_hidden_state_gets_its_gradients(index):
    model = checkpointed(freeze(llama()))
    model.probe = nn.Linear(16, 1)

    def losses(model):
        states = model(IDS, output_hidden_states=True).hidden_states
        return {"loss": checkpoint(model.probe, states[index], use_reentrant=True).sum()}

    assert layers_run(model, losses) == set()


@pytest.mark.parametrize("where", ["model.layers.1", "model.layers.1.mlp"])
@pytest.mark.parametrize("before", [False, True])
def test_a_foreign_checkpoint_in_a_hook_gets_its_gradients(where, before):
    model = freeze(llama())
    model.enable_input_require_grads()
    model.adapter = adapter = Direct(nn.Linear(16, 16))
    if before:
        model.get_submodule(where).register_forward_pre_hook(lambda m, x: (adapter(x[0]), *x[1:]))
    else:
        model.get_submodule(where).register_forward_hook(lambda m, x, y: adapter(y))
    assert "model.layers.0" not in layers_run(model)


def test_a_layers_output_can_be_changed_in_place():
    model = checkpointed(train_only(llama(), LAST))
    model.model.layers[0].register_forward_hook(lambda module, args, output: output.mul_(2))
    assert layers_run(model) == {LAST}


@either_kind
def test_a_tensor_that_a_frozen_layer_keeps_in_an_attribute_gets_its_gradient(reentrant):
    class Steered(nn.Module):
        def forward(self, x):
            return x + self.steering[0]

    model = checkpointed(with_hand_flags(llama(), "lm_head"), reentrant)
    model.vector = nn.Parameter(torch.zeros(16))
    model.model.layers[1].mlp = Steered()
    model.model.layers[1].mlp.steering = [model.vector]
    assert layers_run(model) >= {"model.layers.1", LAST}


@each_visible_kind
@pytest.mark.parametrize("trained", [LAST, "model.layers.0", "model.layers.1"])
def test_a_ctrl_c_in_a_frozen_layer_changes_no_later_step(trained, reentrant):
    def interrupt(x):
        raise KeyboardInterrupt

    model, stock = (checkpointed(train_only(llama(), LAST), reentrant) for _ in range(2))
    layer = model.model.layers[1]
    with trim_backward(model):
        layer.mlp.forward = interrupt
        with pytest.raises(KeyboardInterrupt):
            step(model)
        del layer.mlp.forward
        assert_same(*(step(train_only(one, trained))[0] for one in (model, stock)))
    assert layer.gradient_checkpointing


@either_kind
@pytest.mark.parametrize("part", ["model", "model.layers.1.mlp"])
def test_a_cache_serves_a_frozen_part_and_the_mark_outlives_it(part, reentrant):
    model = checkpointed(freeze(llama()), reentrant)
    model.lm_head = Direct(nn.Linear(16, 32))
    stock = gradients_of(model)
    with trim_backward(model), cache_outputs(model.get_submodule(part)) as cache:
        for _ in range(3):
            assert_same(gradients_of(model), stock)
    assert cache.hits > 0


@either_kind
@pytest.mark.parametrize("part", ["", "model"])
def test_a_cache_skips_the_frozen_lower_layers(part, reentrant, monkeypatch):
    model, runs = checkpointed(train_only(llama(), LAST), reentrant), []
    stock, forward = gradients_of(model), type(model.model.layers[0].mlp).forward
    cache = cache_outputs(model.get_submodule(part), layers="layers" if part else "model.layers")

    def counted(mlp, x):
        runs.extend([len(x)] if mlp is model.model.layers[0].mlp else [])
        return forward(mlp, x)

    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", counted)
    with trim_backward(model):
        for _ in range(3):
            runs.clear()
            torch.testing.assert_close(gradients_of(model), stock)
    assert cache.hits == 2 * len(IDS)
    assert runs == [1]  # the one sample with which the cache checks the layers


def gradients_of(model):
    model.zero_grad()
    model(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    return [param.grad for param in model.parameters() if param.requires_grad]


def test_reversible_layers_keep_the_marks():
    model, losses = build("reformer")  # it seeds itself at random, so only the names can agree
    train_only(model.train(), "reformer.encoder.layers.0").enable_input_require_grads()
    stock, _ = step(model, losses)
    with trim_backward(model):
        assert len(step(model, losses)[0]) == len(stock) > 1


@either_kind
def test_half_precision_under_autocast(reentrant):
    model = checkpointed(train_only(llama().bfloat16(), LAST), reentrant)
    assert layers_run(model, torch.autocast("cpu")(language_loss)) == {LAST}


@either_kind
def test_two_calls_do_what_one_does(reentrant):
    model = checkpointed(train_only(llama(), LAST), reentrant)
    stock, _ = step(model)
    with trim_backward(model), trim_backward(model):
        ours, ran = step(model)
    assert_same(ours, stock)
    assert ran == {LAST}


def hooks_of(model):
    return [
        (dict(m._forward_hooks), dict(m._forward_pre_hooks), set(vars(m))) for m in model.modules()
    ]


@each_visible_kind
def test_removing_restores_the_model_and_copies_are_not_trimmed(reentrant):
    model = checkpointed(with_hand_flags(llama(), LAST), reentrant)
    step(model)
    before = hooks_of(model)
    first, second = trim_backward(model), trim_backward(model)
    assert len(step(copy.deepcopy(model))[1]) == 3
    first.remove()
    assert step(model)[1] == {LAST}
    second.remove()
    assert hooks_of(model) == before
    assert len(step(model)[1]) == 3
    model = llama()
    model.enable_input_require_grads()
    with trim_backward(model):
        model.disable_input_require_grads()
    assert not model.get_input_embeddings()._forward_hooks


def test_a_model_of_another_library_is_refused():
    with pytest.raises(FreezableError, match="no Hugging Face model in this Linear. Pass the"):
        trim_backward(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="`trim_backward` must be bool"):
        FreezeCallback({0: "*"}, unit="step", trim_backward="no")


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.names)
def test_on_two_ranks(name):
    scenario.check(name)


def train(model, folder, callbacks, **settings):
    args = hf.TrainingArguments(
        folder,
        max_steps=2,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    hf.Trainer(model, args, train_dataset=data, callbacks=callbacks).train()
    return model.state_dict()


@either_kind
def test_the_callback_trims_for_the_length_of_training(reentrant, tmp_path):
    def run(**options):
        model, counts = llama(), []
        model.enable_input_require_grads()
        callback = FreezeCallback({0: LAST, 1: "model.layers[1:]"}, unit="step", **options)

        class Counter(hf.TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                counts.append(len(ran))
                ran.clear()
                pickle.dumps(callback)

        name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
        settings = {
            f"{name}_checkpointing": True,
            f"{name}_checkpointing_kwargs": {"use_reentrant": reentrant},
        }
        with watch_backward(model) as ran:
            weights = train(model, tmp_path, [callback, Counter()], **settings)
        return weights, [*counts, len(step(model)[1])]

    (ours, counts), (theirs, stock_counts) = run(), run(trim_backward=False)
    assert_same(ours, theirs)
    assert (counts, stock_counts) == ([1, 2, 3], [3, 3, 3])


def with_lora():
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(checkpointed(llama(), reentrant=True), config)


def through_adapter(adapter, hidden):
    return checkpoint(adapter, hidden, use_reentrant=True)


class AdaptedGPT2(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        config = hf.GPT2Config(vocab_size=32, n_layer=2, n_embd=8, n_head=2, use_cache=False)
        self.gpt, self.adapter = freeze(hf.GPT2Model(config)), nn.Linear(8, 8)
        self.gpt.enable_input_require_grads()

    def forward(self, input_ids, labels):
        return {"loss": through_adapter(self.adapter, self.gpt(input_ids)[0]).square().mean()}


@pytest.mark.parametrize("build", [with_lora, AdaptedGPT2])
def test_under_the_callback_an_adapter_behind_a_reentrant_checkpoint_trains(build, tmp_path):
    ours, theirs = (
        train(build(), tmp_path, [FreezeCallback({0: "*"}, unit="step", trim_backward=trims)])
        for trims in (True, False)
    )
    assert_same(ours, theirs)
    moved = {name for name, value in build().state_dict().items() if not value.equal(ours[name])}
    assert moved >= {name for name in ours if "lora_B" in name or "adapter" in name} > set()


@either_kind
@pytest.mark.parametrize("trained", ["model.layers.0", "*.o_proj", "model.embed_tokens"])
def test_verify_is_quiet_on_a_checkpointed_model_that_is_frozen_in_part(trained, reentrant):
    model = checkpointed(train_only(llama(), trained), reentrant)
    with verify(model):
        step(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's own, at a graph break
@either_kind
@pytest.mark.parametrize("whole", [False, True])
def test_compiled(whole, reentrant):
    torch.compiler.reset()
    model = checkpointed(with_hand_flags(llama(), LAST), reentrant)
    stock, _ = step(model)
    trim_backward(model)
    for part in [model] if whole else model.model.layers:
        part.compile(backend="eager")
    torch.manual_seed(0)
    model.zero_grad()
    language_loss(model)["loss"].backward()
    for name, param in model.get_submodule(LAST).named_parameters(LAST):
        torch.testing.assert_close(param.grad, stock[name])


@pytest.mark.slow
def test_benchmark_runs():
    assert run_example("benchmarks/backward.py", "1", "quick").count("bit-identical") == 4


def test_verify_is_quiet_on_a_trimmed_t5_whose_last_encoder_block_trains():
    sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    model, ids = checkpointed(hf.T5ForConditionalGeneration(config)), torch.tensor([[3, 4, 1]])
    train_only(model, "encoder.block[-1]")
    with trim_backward(model), verify(model):  # a warning would be an error here
        model(ids, labels=ids, use_cache=False).loss.backward()
    assert all(p.grad is not None for p in model.encoder.block[-1].parameters())
