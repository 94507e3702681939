"""The private names of other libraries that we rely on, each checked against the installed release.

We read many of them with a default, so after a rename we would go wrong without an error. Public
names are listed too where we look them up in that way. `with_deepspeed.py` checks DeepSpeed's.
"""

import functools
import importlib
import inspect
import pkgutil
import threading
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from support.private_names import names_in, private_names_in
from torch import nn

import freezable

pytestmark = pytest.mark.filterwarnings("ignore")  # what the libraries say as they are imported

#: By the path of a module, class or other object, the attributes that it must have.
ATTRIBUTES = {
    "sys": "_getframe",
    "torch": "_C _ops _subclasses _foreach_copy_ _foreach_zero_",
    "torch._C": """
        _DisableTorchDispatch _TorchDispatchModeKey _are_functorch_transforms_active _autograd
        _current_autograd_node _current_graph_task_id _disabled_torch_function_impl
        _dispatch_has_kernel_for_dispatch_key _distributed_c10d _get_dispatch_mode
        _get_privateuse1_backend_name _get_tracing_state _has_storage _len_torch_dispatch_stack
        _storage_Use_Count _swap_tensor_impl
    """,
    "torch._C._autograd": """
        _get_sequence_nr _saved_tensors_hooks_disable _saved_tensors_hooks_enable
        _saved_tensors_hooks_is_enabled SavedTensor
    """,
    "torch._C._autograd:SavedTensor": "unpack_hook",
    "torch._ops": "_len_torch_dispatch_stack_pre_dispatch",
    "torch:Tensor": """
        _backward_hooks _base _indices _make_wrapper_subclass _nested_tensor_size
        _post_accumulate_grad_hooks _values _version
    """,
    "torch.autograd:Variable": "_execution_engine",
    "torch.autograd.forward_ad": "_current_level",
    "torch:ops.aten": """
        _addmm_activation _convolution _cudnn_rnn _cudnn_rnn_backward _grouped_mm
        _has_compatible_shallow_copy_type _int_mm _lstm_mps _native_multi_head_attention
        _scaled_dot_product_attention_math_for_mps
        _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
        _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
        _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_flash_attention_for_cpu_backward
        _scaled_dot_product_fused_attention_overrideable
        _scaled_dot_product_fused_attention_overrideable_backward
        _scaled_grouped_mm _scaled_grouped_mm_v2 _scaled_mm _scaled_mm_v2 _to_copy
        _transformer_encoder_layer_fwd _weight_int4pack_mm _weight_int4pack_mm_for_cpu
        _weight_int8pack_mm
    """,
    "torch:ops.aten.mm.default": "_op_dk _schema",
    "torch.nn.modules.module": "_IncompatibleKeys _global_forward_hooks _global_forward_pre_hooks",
    "torch.nn.parallel.distributed": "_find_tensors",
    "torch.nn.parallel:DistributedDataParallel": """
        _build_debug_param_to_name_mapping _ddp_init_helper _get_ddp_logging_data
        _register_builtin_comm_hook _set_static_graph
    """,
    "torch.distributed:Reducer": """
        _check_reducer_finalized _get_zeros_like_grad_buckets _remove_autograd_hooks
    """,
    "torch.distributed._composable_state": "_module_state_mapping",
    "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook": "PowerSGDState",
    "torch.distributed.distributed_c10d": "_get_process_group_store",
    "torch.distributed.tensor": "DTensor",
    "torch.optim.swa_utils": "update_bn",
    "torch.utils": "_python_dispatch _pytree",
    "torch.utils._python_dispatch": "_disable_current_modes _get_current_dispatch_mode_stack",
    "lightning.fabric.wrappers": "_FabricModule",
    "lightning_fabric.wrappers": "_FabricModule",
    "peft:AdaptionPromptModel": "_mark_only_adaption_prompts_as_trainable",
    "peft:PeftModel": "_setup_prompt_encoder",
    "peft.tuners.tuners_utils:BaseTuner": "inject_adapter",
    "peft.tuners.tuners_utils:BaseTunerLayer": "enable_adapters set_adapter set_requires_grad",
    "peft.utils.other:AuxiliaryTrainingWrapper": "enable_adapters set_adapter set_requires_grad",
    "transformers:PreTrainedModel": "_init_weights _keys_to_ignore_on_save",
    "transformers.masking_utils": "find_packed_sequence_indices",
    "transformers.modeling_utils": "PreTrainedModel",
    "transformers.utils.output_capturing": "_active_collector",
}


def a_lock():
    return threading.RLock()


def a_named_tuple():
    return namedtuple("Empty", "")()


def a_module():
    return nn.Linear(1, 1)


def a_state_dict():
    return a_module().state_dict()


def a_storage():
    return torch.ones(1).untyped_storage()


def an_autograd_node():
    x = torch.ones(1, requires_grad=True)
    return (x * x).grad_fn


def a_pruned_module():
    from torch.nn.utils import prune

    return prune.identity(a_module(), "weight")


def a_module_with_weight_norm():
    return nn.utils.weight_norm(a_module())


def a_module_with_spectral_norm():
    return nn.utils.spectral_norm(a_module())


def a_replica():
    return a_module()._replicate_for_data_parallel()


def a_compiled_module():
    return torch.compile(a_module(), backend="eager")


def a_function_that_is_constant_when_compiled():
    return torch.compiler.assume_constant_result(lambda: None)


def a_checkpoint_wrapper():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(a_module())


def a_module_with_an_accelerate_hook():
    from accelerate.hooks import ModelHook, add_hook_to_module

    return add_hook_to_module(a_module(), ModelHook())


def a_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": 4}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=1, **sizes))


def a_model_with_an_adapter():
    from peft import LoraConfig

    model = a_llama()
    model.add_adapter(LoraConfig(r=1))
    return model


def a_checkpointed_layer():
    model = a_llama()
    model.gradient_checkpointing_enable()
    return model.model.layers[0]


#: By a function that builds a real object, the attributes that the object must have.
OBJECTS = {
    a_lock: "_at_fork_reinit",
    a_named_tuple: "_asdict _fields _make _replace",
    a_module: """
        _buffers _compiled_call_impl _forward_hooks _forward_hooks_always_called _forward_pre_hooks
        _apply _forward_pre_hooks_with_kwargs _load_from_state_dict _load_state_dict_post_hooks
        _load_state_dict_pre_hooks _modules _non_persistent_buffers_set _parameters
        _replicate_for_data_parallel _save_to_state_dict
    """,
    a_state_dict: "_metadata",
    a_storage: "_cdata",
    an_autograd_node: "_raw_saved_self _saved_self _sequence_nr",
    a_pruned_module: "weight_orig",
    a_module_with_weight_norm: "weight_g weight_v",
    a_module_with_spectral_norm: "weight_orig weight_u weight_v",
    a_replica: "_is_replica",
    a_compiled_module: "_orig_mod",
    a_function_that_is_constant_when_compiled: "_dynamo_marked_constant",
    a_checkpoint_wrapper: "_checkpoint_wrapped_module",
    a_module_with_an_accelerate_hook: "_hf_hook",
    a_model_with_an_adapter: "_hf_peft_config_loaded",
    a_checkpointed_layer: "_gradient_checkpointing_func",
}

FSDP2 = "torch.distributed.fsdp._fully_shard"
#: Where an object would need several processes, a download or a long run: by the path of the code
#: that sets them, the names that this code must have. Its comments do not count.
SOURCES = {
    "torch.nn.modules.module": "_extra_state",
    "torch.nn.parameter": "_is_param",
    "torch.nn.parallel.distributed": """
        _comm_hooks _delay_all_reduce_all_params _delay_all_reduce_params _has_rebuilt_buckets
        _static_graph_delay_allreduce_enqueued _use_python_reducer _build_params_for_reducer
    """,
    "torch.distributed.algorithms.join": "_join_config",
    "torch.distributed.optim.apply_optimizer_in_backward": "_in_backward_optimizers",
    "torch.distributed.fsdp._common_utils": "_fsdp_flattened _fsdp_wrapped_module _handle",
    "torch.distributed.fsdp._flat_param": "_is_flat_param _numels _params _shapes flat_param",
    f"{FSDP2}._fsdp_state": "_fsdp_param_group _fsdp_param_groups",
    f"{FSDP2}._fsdp_param_group": "_init_mp_dtypes _orig_dtype _partial_reduce_output",
    f"{FSDP2}._fsdp_param": """
        _module_info _sharded_post_forward_param _unsharded_param unsharded_accumulated_grad
    """,
    "lightning.fabric.wrappers": "_forward_module",
    "lightning_fabric.wrappers": "_forward_module",
    "transformers.configuration_utils": "_commit_hash",
    "transformers.core_model_loading": "_weight_conversions",
    "transformers.models.wav2vec2.modeling_wav2vec2:Wav2Vec2FeatureEncoder": "_requires_grad",
    "transformers.integrations.neftune": "neftune_noise_alpha",
    "transformers.utils.output_capturing": "_output_capturing_hooks_installed",
}

#: Pieces from which we build names. The tables have the whole names.
AFFIXES = {"_backward", "_flags", "_g", "_orig", "_raw_saved_", "_saved_", "_u", "_v"}
#: These have tests of their own below.
TESTED_APART = {"_module_mode", "_weight_qdata"}
#: We put `_by_rows` on the objects of others, as we do the names that have "freezable" in them.
#: `_inspection` is a folder of ours, which `__init__.py` names in a string to import it on demand.
OURS = {"_by_rows", "_inspection"}


def listed(table):
    return {name for names in table.values() for name in names.split()}


def lacking(owner, names):
    return [name for name in names.split() if not hasattr(owner, name)]


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_a_library_has_the_attributes_that_we_use(path):
    assert lacking(pkgutil.resolve_name(path), ATTRIBUTES[path]) == []


@pytest.mark.parametrize("build", OBJECTS)
def test_a_real_object_has_the_attributes_that_we_use(build):
    assert lacking(build(), OBJECTS[build]) == []


@pytest.mark.parametrize("path", SOURCES)
def test_a_librarys_source_has_the_names_that_we_use(path):
    found = names_in(inspect.getsource(pkgutil.resolve_name(path)))
    assert [name for name in SOURCES[path].split() if name not in found] == []


def test_transformers_sets_hf_peft_config_loaded_on_the_instance():
    """We look in `vars(model)`, so a default on the class would not do."""
    assert vars(a_model_with_an_adapter()).get("_hf_peft_config_loaded") is True


def test_torchao_saves_a_quantised_weight_as_weight_qdata():
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = nn.Sequential(nn.Linear(4, 4))
    quantize_(model, Int8WeightOnlyConfig(version=2))
    tensors, _ = flatten_tensor_state_dict(model.state_dict())
    assert "0._weight_qdata" in tensors


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize(
    ("attribute", "file"),
    [("validate_loop", "evaluation_loop"), ("predict_loop", "prediction_loop")],
)
def test_lightnings_loops_have_run_and_module_mode(package, attribute, file):
    """We find a loop by the frame of its `run`, and then correct the modes that it restores."""
    trainer = importlib.import_module(package).Trainer(accelerator="cpu", logger=False)
    loop = getattr(trainer, attribute)
    run = type(loop).run
    # Lightning's decorator for `no_grad` sets no `__wrapped__`.
    run = inspect.getclosurevars(run).nonlocals.get("loop_run", inspect.unwrap(run))
    assert run.__globals__["__name__"] == f"{package}.loops.{file}"
    assert (run.__code__.co_name, run.__code__.co_varnames[0]) == ("run", "self")
    assert lacking(loop, "_module_mode trainer") == []
    assert lacking(loop._module_mode, "mode restore") == []


def test_torch_wraps_an_optimizers_step_in_a_closure_over_func():
    assert "func" in torch.optim.Optimizer.profile_hook_step(print).__code__.co_freevars


@functools.cache
def our_sources():
    files = sorted(Path(freezable.__file__).parent.rglob("*.py"))
    # That file lists our own modules of earlier releases.
    return [file.read_text("utf-8") for file in files if file.name != "_pickles.py"]


def unlisted(sources):
    """A name that the package also defines counts as its own, so list such a name by hand."""
    foreign = private_names_in(sources)
    deepspeed = Path(__file__).parent / "distributed" / "with_deepspeed.py"
    known = listed(ATTRIBUTES) | listed(OBJECTS) | listed(SOURCES) | AFFIXES | TESTED_APART | OURS
    for path in (*ATTRIBUTES, *SOURCES):
        known.update(path.replace(":", ".").split("."))
    known |= names_in(deepspeed.read_text("utf-8"))
    return sorted(name for name in foreign - known if "freezable" not in name)


def test_every_private_name_that_the_package_uses_is_listed():
    assert unlisted(our_sources()) == [], "Add each to a table in this file."


@pytest.mark.parametrize(
    "code",
    [
        "module._novel",
        "module._novel = 1",
        "self._novel()",
        "getattr(module, '_novel', None)",
        "sys.modules.get('torch._novel.part')",
        "import torch._novel",
        "from torch import _novel",
        "from torch._novel import part",
        "function(_novel=1)",
    ],
)
def test_the_scan_finds_a_new_private_name(code):
    assert unlisted([code, "self._own = 1", "other._own"]) == ["_novel"]
