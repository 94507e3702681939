"""Comparing a model under `trim_backward` with stock transformers.

As a script, this is what each of two gloo ranks runs for `test_trim_backward.py`.
"""

import contextlib
import copy

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers.modeling_layers import GradientCheckpointingLayer

from freezable import train_only
from freezable._torch.private.fsdp import local_part
from freezable.transformers import trim_backward
from support.processes import Scenarios

#: Before transformers 5.23, a reentrant checkpoint hides a layer's call from every hook.
HOOKS_RUN_INSIDE = GradientCheckpointingLayer.__call__ is not torch.nn.Module.__call__


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=3, **sizes, **settings))


def language_loss(model):
    tokens = torch.randint(3, 31, (2, 8))
    return {"loss": model(input_ids=tokens, labels=tokens).loss}


def marked(model):
    """Mark the embeddings of every tower. transformers 4 has to be asked for each."""
    for part in model.modules():
        if isinstance(part, hf.PreTrainedModel):
            with contextlib.suppress(NotImplementedError):
                part.enable_input_require_grads()
    return model


def checkpointed(model, reentrant=False):
    """Switch checkpointing on, with the marks that transformers 4 adds only for peft."""
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": reentrant})
    if hf.__version__.startswith("4.") and model.main_input_name == "input_ids":
        marked(model)
    return model.train()


@contextlib.contextmanager
def watch_backward(model):
    """A set that gets the name of each layer that runs backward."""
    names = {
        m: name for name, m in model.named_modules() if isinstance(m, GradientCheckpointingLayer)
    }
    ran = set()

    def watch(layer, args, output):
        hidden = output[0] if isinstance(output, tuple) else output
        if layer in names and hidden.requires_grad:
            hidden.register_hook(lambda _: ran.add(names[layer]))

    # A global hook sees what `forward` has returned, before any hook of the layer's own.
    with torch.nn.modules.module.register_module_forward_hook(watch):
        yield ran


def step(model, losses=language_loss, seed=0):
    """The loss and all gradients, and the layers that ran backward."""
    torch.manual_seed(seed)
    model.zero_grad()
    with watch_backward(model) as ran:
        loss = sum(losses(model).values())
        loss.backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **gradients}, ran


def assert_same(ours, theirs):
    assert len(ours) > 1
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def layers_run(model, losses=language_loss):
    """The layers that run backward when trimmed, and checks that the gradients are stock's."""
    stock, _ = step(model, losses)
    with trim_backward(model):
        trimmed, ran = step(model, losses)
    assert_same(trimmed, stock)
    return ran


def with_hand_flags(model, *prefixes):
    for name, param in model.named_parameters():
        param.requires_grad = name.startswith(prefixes)
    return model


scenario = Scenarios(__file__)


@scenario("reentrant", "not reentrant")
def ddp(kind):
    model = checkpointed(llama(), kind == "reentrant")
    stock, trimmed = DDP(copy.deepcopy(model)), DDP(model)
    trim_backward(trimmed)
    for stage, count in (("model.layers[-1]", 1), ("model.layers[1:]", 2), ("lm_head", 0)):
        (theirs, all_layers), (ours, ran) = (
            step(train_only(wrapper, stage), seed=dist.get_rank()) for wrapper in (stock, trimmed)
        )
        assert_same(ours, theirs)
        assert (len(all_layers), len(ran)) == (3, count)


@scenario("reentrant", "not reentrant")
def fsdp2(kind):
    stock, trimmed = (checkpointed(llama(), kind == "reentrant") for _ in range(2))
    for model in (stock, trimmed):
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    trim_backward(trimmed)
    for stage, count in (("model.layers[-1]", 1), ("model.layers[1:]", 2), ("lm_head", 0)):
        (theirs, _), (ours, ran) = (
            step(train_only(model, stage), seed=dist.get_rank()) for model in (stock, trimmed)
        )
        assert_same(*({name: local_part(t) for name, t in r.items()} for r in (ours, theirs)))
        assert len(ran) == count


if __name__ == "__main__":
    scenario.main()
