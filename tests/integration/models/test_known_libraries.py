"""Holds on the classes of torchvision, transformers, peft and loralib that we know."""

import contextlib
import copy

import loralib
import peft
import pytest
import torch
import transformers
from support.models import assert_equal, container, in_eval, observe, trainable, weights
from torch import nn
from torchvision.models import detection, googlenet

import freezable
from freezable import FreezableWarning, as_frozen, freeze, train_only, unfreeze

pytestmark = pytest.mark.filterwarnings("ignore:::transformers")


def faster_rcnn():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4))
    backbone.out_channels = 4
    anchors = detection.rpn.AnchorGenerator(((16,),), ((1.0,),))
    predictor = detection.faster_rcnn.FastRCNNPredictor(8, 2)
    head = detection.faster_rcnn.TwoMLPHead(4 * 49, 8)
    parts = {"rpn_anchor_generator": anchors, "box_head": head, "box_predictor": predictor}
    return detection.FasterRCNN(backbone, min_size=(32, 40, 48), max_size=48, **parts)


def detect(model):
    torch.manual_seed(1)
    target = {"boxes": torch.tensor([[4.0, 4, 20, 20]]), "labels": torch.tensor([1])}
    return model([torch.rand(3, 32, 32)], [target])


@pytest.mark.parametrize(
    "call",
    [
        lambda m: freeze(m, "roi_heads"),
        lambda m: freeze(m.rpn),
        lambda m: train_only(m, "backbone"),
        lambda m: unfreeze(freeze(m), "backbone"),
        lambda m: (freeze(m), unfreeze(m.backbone), m.train()),
        lambda m: (freeze(m.eval(), "rpn", "transform"), m.train()),
        lambda m: as_frozen(m, exclude="backbone").__enter__(),
    ],
)
def test_a_detector_keeps_its_losses(call):
    model = faster_rcnn()
    expected = detect(copy.deepcopy(model))
    call(model)
    assert len(expected) == 4
    assert_equal(detect(model), expected)
    assert_equal(detect(model.train()), expected)
    assert detect(model.eval())[0].keys() == {"boxes", "labels", "scores"}


def test_a_wholly_frozen_detector_predicts():
    model = container(detector=faster_rcnn(), head=nn.PReLU())
    expected = detect(copy.deepcopy(model.detector).eval())
    with as_frozen(model.detector):
        assert_equal(detect(model.detector), expected)
    assert_equal(detect(freeze(model, "detector").train().detector), expected)


def test_auxiliary_outputs_need_a_selector_in_eval():
    model = googlenet(num_classes=2, init_weights=False)
    x = torch.randn(2, 3, 32, 32)
    assert isinstance(freeze(model)(x), torch.Tensor)
    assert len(freeze(unfreeze(model), eval=[nn.BatchNorm2d, nn.Dropout])(x)) == 3


SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
IDS = torch.arange(64).view(2, 32) % 32


def llama():
    config = transformers.LlamaConfig(intermediate_size=32, attention_dropout=0.5, **SIZES)
    return transformers.LlamaForCausalLM(config)


def opt():  # its layers' dropout reads their own flag
    config = transformers.OPTConfig(ffn_dim=32, word_embed_proj_dim=16, dropout=0.5, **SIZES)
    return transformers.OPTForCausalLM(config)


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **SIZES)
    )


def t5():
    sizes = {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 4, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **SIZES))


def saved_bytes_and_gradient(model, prompt):
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    prompt = prompt.clone().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(inputs_embeds=prompt, labels=IDS).loss
    loss.backward()
    return sum(saved.values()), prompt.grad


@pytest.mark.parametrize("build", [llama, opt, gpt2, t5])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["all", "layers"])
def test_held_layers_keep_gradient_checkpointing(build, reentrant, part):
    model, prompt = build(), torch.randn(2, 32, 16)
    layers = [m for m in model.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
    freeze(model, *([] if part == "all" else [layers]))
    loop, plain = copy.deepcopy(model), copy.deepcopy(model)
    loop = unfreeze(loop, partial=False).requires_grad_(False)
    for each, twin in zip(model.parameters(), loop.parameters()):
        twin.requires_grad = each.requires_grad
    results = []
    for each in (model, loop, plain):
        if each is not plain:
            each.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        results.append(saved_bytes_and_gradient(each, prompt))
    assert results[0][0] <= 1.2 * results[1][0] < 0.5 * results[2][0]
    torch.testing.assert_close(results[0][1], results[2][1])
    assert observe(model) == observe(plain)
    assert not any(m._forward_pre_hooks for m in unfreeze(model).modules())


def test_a_layer_that_is_given_a_cache_is_not_checkpointed():
    model, prompt = freeze(gpt2()), torch.randn(2, 3, 16, requires_grad=True)
    gradients = []
    for _ in range(2):
        cache = transformers.DynamicCache()
        loss = model(inputs_embeds=prompt, past_key_values=cache).logits.sum()
        gradients.append(torch.autograd.grad(loss, prompt))
        model.gradient_checkpointing_enable()
        assert cache.get_seq_length() == 3
    assert_equal(*gradients)


def test_a_held_model_that_checkpoints_can_still_decode():
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with as_frozen(model):
        assert model(IDS).past_key_values.get_seq_length() == 32
    assert freeze(model)(IDS).past_key_values is None  # as in the loop
    assert model(IDS, use_cache=True).past_key_values.get_seq_length() == 32
    assert model.eval()(IDS).past_key_values.get_seq_length() == 32
    prompt = torch.randn(2, 3, 16, requires_grad=True)
    assert torch.autograd.grad(model(inputs_embeds=prompt).logits.square().sum(), prompt)[0].any()


@pytest.mark.parametrize("options", [{"use_reentrant": True}, {"preserve_rng_state": True}])
@pytest.mark.parametrize("in_block", [False, True])
def test_autograd_grad_passes_through_an_evaluated_model_that_checkpoints(options, in_block):
    model, prompt = llama(), torch.randn(2, 3, 16, requires_grad=True)
    model.gradient_checkpointing_enable(options)  # without `use_reentrant`, torch is reentrant too

    def gradient():
        return torch.autograd.grad(
            model(inputs_embeds=prompt, use_cache=False).logits.sum(), prompt
        )

    model.eval()
    expected = gradient()
    freeze(model.train()).eval()
    with as_frozen(model) if in_block else contextlib.nullcontext():
        assert torch.equal(gradient()[0], expected[0])


@pytest.mark.parametrize(("build", "part"), [(llama, "model"), (t5, "decoder")])
def test_checkpointing_in_a_held_part_and_after_a_validation_pass(build, part):
    model, prompt = build(), torch.randn(2, 32, 16)
    model.gradient_checkpointing_enable()
    expected, _ = saved_bytes_and_gradient(model, prompt)
    assert saved_bytes_and_gradient(freeze(model, getattr(model, part)), prompt)[0] <= expected
    modes = {module: module.training for module in model.modules()}
    model.eval()
    for module, mode in modes.items():  # as Lightning does
        module.training = mode
    assert saved_bytes_and_gradient(model, prompt)[0] <= expected


def test_a_compiled_frozen_model_has_the_same_gradient_under_checkpointing():
    model, prompt = opt(), torch.randn(2, 32, 16)
    model.config.num_hidden_layers, model.model.decoder.layers = 1, model.model.decoder.layers[:1]
    _, expected = saved_bytes_and_gradient(freeze(model), prompt)
    model.gradient_checkpointing_enable()
    run = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(saved_bytes_and_gradient(run, prompt)[1], expected)
    assert len(in_eval(model)) == len(list(model.modules()))


def with_adapters():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(llama(), config)
    model.add_adapter("other", config)
    return model


def disable_for_a_while(model):
    with model.disable_adapter():
        pass


@pytest.mark.parametrize("eval", [True, False])
@pytest.mark.parametrize("switch", [disable_for_a_while, lambda m: m.set_adapter("other")])
def test_switching_adapters_counts_for_after_the_freeze(switch, eval):
    model = with_adapters()
    twin = copy.deepcopy(model)
    switch(twin)
    with as_frozen(model, eval=eval):
        switch(model)
        assert trainable(model) == set()
    assert trainable(model) == trainable(twin) != set()
    frozen = freeze(with_adapters(), eval=eval)
    for model in (copy.deepcopy(frozen), frozen):
        switch(model)
        assert trainable(model.train()) == set()
        assert trainable(unfreeze(model)) == trainable(twin)
        assert not any("set_adapter" in vars(part) for part in model.modules())


def test_adapters_outside_the_freeze_and_flags_set_by_hand_train():
    model = freeze(with_adapters(), "*.layers.0")
    before = trainable(model)
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight"
    model.get_parameter(name).requires_grad_(True)
    disable_for_a_while(model)
    assert trainable(model.train()) == before | {name}


def test_a_layer_that_merges_its_adapter_in_eval_mode():
    model = nn.Sequential(loralib.Linear(4, 4, r=2, lora_dropout=0.5), nn.Linear(4, 4))
    nn.init.normal_(model[0].lora_B)
    before = weights(model)
    with as_frozen(model):
        assert_equal(weights(model), before)
    assert_equal(weights(freeze(model, "0").train()), before)
    assert in_eval(model) == {"0.lora_dropout"}


@pytest.mark.filterwarnings("ignore:Tied parameters")
@pytest.mark.parametrize(
    "call",
    [
        lambda m: freeze(m, exclude="lm_head"),
        lambda m: freeze(m, "lm_head"),
        lambda m: train_only(m, "lm_head"),
        lambda m: train_only(m, "transformer", exclude="lm_head"),
        lambda m: unfreeze(freeze(m), "transformer.wte"),
        lambda m: (freeze(m), unfreeze(m.lm_head)),
        lambda m: (freeze(m), unfreeze(m.transformer.wte, partial=False)),
        lambda m: freeze(m.lm_head),
    ],
)
@pytest.mark.parametrize("bases", [(), (freezable.FreezableModule,)])
def test_a_freeze_in_init_treats_ties_alike_in_from_pretrained(call, bases, tmp_path):
    class Model(*bases, transformers.GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            call(self)

    built = Model(gpt2().config)
    built.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path)
    assert trainable(loaded) == trainable(built)
    assert freezable.grad_map(loaded) == freezable.grad_map(built)


def test_verify_warns_of_the_mode_that_from_pretrained_leaves(tmp_path):
    gpt2().save_pretrained(tmp_path)
    model = train_only(transformers.GPT2LMHeadModel.from_pretrained(tmp_path), "transformer.h.3")
    message = r"'transformer.h.3.attn.attn_dropout'.*model.train\(\)"
    with pytest.warns(FreezableWarning, match=message), freezable.verify(model):
        model(IDS, labels=IDS).loss.backward()
    with freezable.verify(model.train()):
        model(IDS, labels=IDS).loss.backward()
