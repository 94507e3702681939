"""What reads the mode of a Hugging Face model from outside: NEFTune, and the choice of kernels."""

import copy

import kernels
import peft
import pytest
import torch
import transformers as hf
from support.architectures import BUILDERS, TEXT
from support.models import container, in_eval
from torch import nn
from transformers.integrations.neftune import activate_neftune, deactivate_neftune

from freezable import FreezableModule, as_frozen, freeze, train_only, unfreeze
from freezable.transformers import FreezeCallback

pytestmark = pytest.mark.filterwarnings("ignore:::transformers", "ignore:.*pin_memory")

IDS = torch.arange(3, 11).view(1, 8)


class FreezableLlama(FreezableModule, hf.LlamaForCausalLM):
    pass


def llama(cls=hf.LlamaForCausalLM):
    return cls(hf.LlamaConfig(**TEXT))


def with_a_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(freeze(llama()), config)


def has_noise(embedding, output, ids):
    return not torch.equal(output, embedding.weight[ids])


@pytest.mark.parametrize(
    ("build", "stages"),
    [
        (lambda: freeze(llama(), "*.embed_tokens"), None),
        (lambda: train_only(llama(FreezableLlama), "lm_head"), None),
        (with_a_prompt, None),
        (llama, {0: "*", 1: "lm_head"}),
    ],
)
def test_neftune_adds_its_noise_to_a_frozen_embedding(build, stages, tmp_path):
    model, noisy = build(), []
    embedding = model.get_input_embeddings()

    class Watch(hf.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):  # so that the hook comes after NEFTune's
            embedding.register_forward_hook(lambda m, x, y: noisy.append(has_noise(m, y, x[0])))

    data = [{"input_ids": IDS[0], "labels": IDS[0]}]
    arguments = hf.TrainingArguments(
        tmp_path,
        max_steps=2,
        neftune_noise_alpha=5,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    callbacks = [Watch(), *([FreezeCallback(stages, unit="step")] if stages else [])]
    hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks).train()
    assert noisy == [True, False, True, False]
    assert not embedding.weight.requires_grad


def test_only_the_embedding_with_neftune_keeps_its_mode_in_a_block():
    model = llama()
    embedding, hook = model.get_input_embeddings(), activate_neftune(model, 5)
    with as_frozen(model):
        assert has_noise(embedding, embedding(IDS), IDS)
        assert len(in_eval(model)) == len(list(model.modules())) - 1
    freeze(model)
    deactivate_neftune(model, hook)
    assert not model.train().get_input_embeddings().training
    assert in_eval(unfreeze(model)) == set()


class InferenceKernel(nn.Module):
    has_backward = False

    def forward(self, hidden_states):
        return type(self).forward(self, hidden_states).detach()


class Repository:
    """Where the `kernels` library gets a layer from, here with no download."""

    def load(self):
        return InferenceKernel


@pytest.fixture
def kernelized():
    model = llama().eval()  # as `from_pretrained` leaves it
    expected = copy.deepcopy(model)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository()}}, inherit_mapping=False):
        model.set_use_kernels(True)
        yield model, expected


def gradient(model):
    prompt = torch.linspace(-1, 1, 8 * 16).view(1, 8, 16).requires_grad_()
    return torch.autograd.grad(model(inputs_embeds=prompt, labels=IDS).loss, prompt)


def test_a_frozen_model_has_kernels_for_training_while_gradients_pass(kernelized):
    model, expected = kernelized
    whole = container(prompt=nn.Embedding(8, 16), model=freeze(model))
    for _ in range(2):
        whole.train()
        torch.testing.assert_close(gradient(model), gradient(expected))
        whole.eval()
        with torch.no_grad():
            model(IDS)
        assert model.kernels_mode == kernels.Mode.INFERENCE


@pytest.mark.slow
def test_a_compiled_model_is_given_its_kernels_by_hand(kernelized):
    model, expected = kernelized
    run = torch.compile(freeze(model).train(), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="does not require grad"):
        gradient(run)
    model.kernels_mode = kernels.Mode.TRAINING
    torch.compiler.reset()
    torch.testing.assert_close(gradient(run), gradient(expected))


def test_a_frozen_teacher_keeps_the_kernels_for_inference(kernelized):
    model, expected = kernelized
    freeze(model.train()).train()(IDS)
    assert model.kernels_mode == kernels.Mode.INFERENCE
    with as_frozen(unfreeze(model)):
        torch.testing.assert_close(gradient(model), gradient(expected))


@pytest.mark.parametrize(
    "way_round",
    [
        lambda model: freeze(model, "wav2vec2"),
        lambda model: freeze(model, "wav2vec2", eval="class:*FeatureEncoder"),
        lambda model: freeze(model, "wav2vec2", eval=False).freeze_feature_encoder(),
    ],
)
def test_wav2vec2_takes_audio_that_needs_a_gradient_only_when_held(way_round):
    model, _ = BUILDERS["wav2vec2"]()
    front, audio = nn.Linear(160, 160), torch.randn(2, 160)
    with pytest.raises(RuntimeError, match="only change requires_grad flags of leaf variables"):
        freeze(copy.deepcopy(model), "wav2vec2", eval=False)(front(audio))
    way_round(model)
    model(front(audio)).logits.sum().backward()
    assert front.weight.grad.any()
