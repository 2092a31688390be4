"""One test for each private torch API that the tracers lean on, so that a new release shows which one it broke."""

import ast
import gc
import re
import threading
import weakref
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn, ones

import analyzer
import tests.nets
from analyzer.trace.torch_internals import clues, dispatcher, fake_mesh, fsdp, gpu_state, modes, objects, torchscript

C, aten = torch._C, torch.ops.aten
COMPOSITE = C.DispatchKey.CompositeImplicitAutograd
needs_jit = pytest.mark.skipif(not hasattr(C, "_create_graph_by_tracing"), reason="this torch has no jit tracer")


class Seen(list):
    """A dispatch mode that is no TorchDispatchMode."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.append(func._schema.name)
        return func(*args, **kwargs or {})

    def __enter__(self):
        C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_):
        assert C._pop_torch_dispatch_stack(None) is self


class Functions(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Hollow(Tensor):
    __torch_function__ = C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func._schema.name


def hollow(*shape):
    strides = torch.empty(shape).stride()
    return Tensor._make_wrapper_subclass(
        Hollow, shape, strides, 0, None, torch.float32, torch.strided, "cpu", False, False
    )


def test_dispatch_stack():
    with Seen() as seen:
        assert C._len_torch_dispatch_stack() == 1
        ones(2)
    assert seen == ["aten::ones"]


def test_composites_arrive_whole_below_autograd():
    x = ones(2, 3)
    with C._AutoDispatchBelowADInplaceOrView(), Seen() as seen:
        nn.functional.linear(x, x)
    assert seen == ["aten::linear"]


def test_autograd_can_be_seen_to_be_off():
    with C._AutoDispatchBelowADInplaceOrView():
        assert C._dispatch_tls_is_dispatch_key_excluded(C.DispatchKey.AutogradFunctionality)
        with torch.inference_mode(False):
            assert not C._dispatch_tls_is_dispatch_key_excluded(C.DispatchKey.AutogradFunctionality)


def test_composite_kernel_can_be_called():
    x = ones(2, 3)
    assert C._dispatch_has_kernel_for_dispatch_key("aten::linear", COMPOSITE)
    with Seen() as seen:
        aten.linear.default._op_dk(COMPOSITE, x, x)
    assert "aten::mm" in seen


def test_python_kernels_show_in_the_dump_and_can_be_called():
    library = torch.library.Library("private_api_tests", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    assert re.search(
        r"^CPU: registered at .*(\.py|/dev/null):\d+ ::", C._dispatch_dump("private_api_tests::twice"), re.M
    )
    assert torch.ops.private_api_tests.twice.default.redispatch(C.DispatchKeySet(C.DispatchKey.CPU), ones(())) == 2


def test_operator_names_and_schemas():
    assert "aten::mm" in C._dispatch_get_all_op_names()
    assert aten.add_.Tensor._schema.arguments[0].alias_info.is_write
    assert isinstance(aten.mm, torch._ops.OpOverloadPacket)
    assert isinstance(aten.mm.default, torch._ops.OpOverload)


def test_wrapper_has_a_shape_and_refuses_its_pointer():
    tensor = hollow(2, 3)
    C._set_throw_on_mutable_data_ptr(tensor)
    assert (tensor.shape, tensor.device.type) == ((2, 3), "cpu")
    with pytest.raises(RuntimeError, match="data pointer"):
        tensor.data_ptr()


def test_wrapper_can_change_its_shape():
    tensor = hollow(2, 3)
    with C._DisableTorchDispatch():
        C.TensorBase.data.__set__(tensor, hollow(6))
    assert tensor.shape == (6,)


def test_parameter_flag_and_subclass():
    tensor = hollow(2)
    tensor._is_param = True
    assert isinstance(tensor, nn.Parameter)
    assert type(Tensor._make_subclass(nn.Parameter, ones(2), True)) is nn.Parameter


def test_attention_kernel_is_chosen_without_values():
    with C._DisableTorchDispatch():
        assert torch._fused_sdp_choice(*[hollow(1, 2, 3, 8)] * 3) > 0
        assert torch._fused_sdp_choice(*[hollow(2, 3, 8)] * 3, dropout_p=0.5) == 0


def test_storage_has_an_identity_and_reports_its_end():
    tensor, ended = ones(4), []
    view = tensor[1:]
    assert view.untyped_storage()._cdata == tensor.untyped_storage()._cdata
    weakref.finalize(tensor.untyped_storage(), ended.append, True)
    del tensor
    assert not ended
    del view
    assert ended


def test_function_modes_can_be_counted_and_disabled():
    with Functions() as mode:
        assert C._len_torch_function_stack() == 1
        with C.DisableTorchFunction():
            ones(2)
    assert mode.seen == []


def test_autocast_can_be_seen_and_disabled():
    assert not C._is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert C._is_any_autocast_enabled()
        with C._DisableAutocast():
            assert (ones(2, 2) @ ones(2, 2)).dtype == torch.float32


def test_function_transforms_can_be_seen_and_unwrapped():
    def inside(row):
        assert C._functorch.peek_interpreter_stack() is not None
        assert C._functorch.is_functorch_wrapped_tensor(row)
        with C._DisableFuncTorch():
            assert C._functorch.get_unwrapped(row).shape == (2, 3)
        return row

    torch.vmap(inside)(ones(2, 3))


def test_autograd_numbers_its_nodes_and_names_the_running_one():
    x, running = ones((), requires_grad=True), []
    number = C._autograd._get_sequence_nr()
    y = x * 2
    y.grad_fn.register_prehook(lambda _: running.append(C._current_autograd_node()._sequence_nr()))
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((y,), (ones(()),), False, False, (), allow_unreachable=True, accumulate_grad=True)
    assert (running, x.grad) == ([number], 2)


def test_module_call_can_be_replaced():
    module = nn.ReLU()
    module._compiled_call_impl = lambda x: ("seen", module._call_impl(x))
    assert module(ones(())) == ("seen", 1)
    assert {"_parameters", "_buffers", "_modules", "_forward_hooks", "_backward_pre_hooks"} <= vars(module).keys()
    assert nn.modules.module._global_forward_hooks == nn.modules.module._global_forward_pre_hooks == {}


def test_dynamo_reads_its_stance_from_one_object():
    from torch._dynamo import eval_frame

    with torch.compiler.set_stance("force_eager"):
        assert eval_frame._stance.stance == "force_eager"
    module = nn.ReLU()
    compiled = torch.compile(module, backend="eager")
    assert isinstance(compiled, eval_frame.OptimizedModule)
    assert compiled._orig_mod is module


def test_higher_order_operators_reach_function_modes_and_have_a_plain_form():
    cond = torch.ops.higher_order.cond
    assert isinstance(cond, torch._ops.HigherOrderOperator)
    assert cond.py_kernels[C.DispatchKey.CompositeExplicitAutograd](True, lambda: 1, lambda: 2, ()) == 1


def test_exported_module_knows_its_inputs():
    module = torch.export.export(nn.ReLU(), (ones(2),), strict=False).module()
    assert torch.fx._pytree.tree_flatten_spec(((5,), {}), module._in_spec) == [5]
    assert torch.utils._pytree.tree_map_only(int, str, [1, None]) == ["1", None]


def test_memory_format_rule():
    tensor = ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert torch._prims_common.suggest_memory_format(tensor) == torch.channels_last


def test_parts_of_jagged_and_sparse_tensors():
    jagged = torch.nested.nested_tensor_from_jagged(ones(4, 3), torch.tensor([0, 1, 4]))
    assert (jagged._values.shape, jagged._offsets.tolist(), jagged._lengths, jagged._ragged_idx) == (
        (4, 3),
        [0, 1, 4],
        None,
        1,
    )
    sparse = torch.eye(3).to_sparse()
    assert (sparse._values().shape, sparse._indices().shape) == ((3,), (2, 3))
    assert ones(2).to_mkldnn().layout == torch._mkldnn


@needs_jit
def test_jit_graph_can_be_read_while_tracing():
    kinds = []

    def traced(x):
        state = C._get_tracing_state()
        state.push_scope("7")
        y = x.relu()
        state.pop_scope()
        C._set_tracing_state(None)
        x.sin()
        C._set_tracing_state(state)
        kinds.extend(node.kind() for node in state.graph().nodes())
        kinds.append(C._get_value_trace(y).node().kind())
        raise StopIteration

    with pytest.raises(StopIteration):
        C._create_graph_by_tracing(traced, (ones(2),), lambda _: "", False, False)
    assert kinds == ["prim::TracedModuleForward", "aten::relu"]


@pytest.mark.skipif(not hasattr(C, "_set_graph_executor_optimize"), reason="this torch has no TorchScript")
def test_script_optimiser_switch_belongs_to_a_thread():
    thread = threading.Thread(target=C._set_graph_executor_optimize, args=(False,))
    thread.start()
    thread.join()
    assert C._get_graph_executor_optimize()
    assert hasattr(C.ConcreteModuleType, "from_jit_type")


def test_a_mode_can_see_and_restore_the_callers_autocast():
    class Inside(Seen):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self += [torch.is_autocast_enabled("cpu"), modes.autocast_dtype_at_call("cpu")]
            for without in ((), ("cpu",)):
                with modes.autocast_as_at_call(dispatcher.autocast_keys_except(without)):
                    self.append((x @ x).dtype)
            return x

    x = ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16), Inside() as seen:
        x.relu()
    assert seen == [False, torch.bfloat16, torch.bfloat16, torch.float32]
    assert {"cpu", "cuda", "mps"} <= dispatcher.AUTOCAST_KEYS.keys()
    assert {"_RestorePythonTLSSnapshot", "_ForceDispatchKeyGuard"} <= set(dir(C))
    assert C._dispatch_tls_local_include_set() != C._dispatch_tls_local_exclude_set()


def test_a_structured_kernel_makes_its_output_and_calls_the_out_form():
    x = ones(2, 3)
    with Seen() as seen:
        dispatcher.call_kernel(aten.mm.default, dispatcher.STRUCTURED, (x, x.T), {})
    assert seen[-2:] == ["aten::empty", "aten::mm"]


def test_the_default_device_is_a_function_mode():
    depth = C._len_torch_function_stack()
    with modes.function_modes_restored():
        torch.set_default_device("meta")
        assert torch._GLOBAL_DEVICE_CONTEXT.device_context.device.type == "meta"
        Functions().__enter__()
        assert isinstance(C._pop_torch_function_stack(), Functions)
    assert (C._len_torch_function_stack(), ones(1).device.type) == (depth, "cpu")


def test_the_tables_of_a_module():
    module = nn.BatchNorm1d(2)
    module.register_buffer("table", ones(1), persistent=False)
    assert module._non_persistent_buffers_set == vars(module)[objects.NON_PERSISTENT] == {"table"}
    assert {"_forward_pre_hooks", "_backward_hooks"} <= set(objects.CALL_HOOK_TABLES) < set(objects.HOOK_TABLES)
    assert [name for name, _ in objects.own_tensors(module)][::5] == ["weight", "table"]
    assert objects.class_name(module) == module._get_name() == "BatchNorm1d"


@pytest.mark.filterwarnings("ignore")
def test_settings_and_caches():
    with torch.backends.mkldnn.flags(enabled=False):
        assert not C._get_mkldnn_enabled()
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    with nn.utils.parametrize.cached():
        assert layer.weight is next(iter(nn.utils.parametrize._cache.values()))
    from torch.nested._internal import nested_tensor

    assert hasattr(nested_tensor, "_dummy_instance")
    assert torch.Generator()._cdata != torch.default_generator._cdata


@pytest.mark.filterwarnings("ignore")
def test_strided_nested_tensors_and_packed_weights():
    assert torch.nested.nested_tensor([ones(2), ones(3)])._nested_tensor_size().tolist() == [[2], [3]]
    packed = torch.ao.nn.quantized.Linear(7, 5)._packed_params._packed_params
    assert packed._has_method("__getstate__") and packed._type().name() == "LinearPackedParamsBase"
    assert objects.unpack(packed)[0].shape == (5, 7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_a_scripted_module_can_be_rebuilt():
    traced = torch.jit.trace(nn.Linear(2, 3), ones(2))
    inner = traced._actual_script_module
    assert inner._c.getattr("weight").shape == (3, 2) and hasattr(inner, "_construct")
    assert torch.jit.script(nn.ReLU())._concrete_type is not None
    assert torchscript.copy_of(traced, torch.zeros_like)(ones(2)).tolist() == [0, 0, 0]


def test_operators_can_be_listed_and_defined_for_a_while():
    assert "aten::view" in {schema.name for schema in C._jit_get_all_schemas()}
    with torch.library._scoped_library("private_api_tests", "FRAGMENT") as library:
        library.define("brief() -> ()")
    assert "private_api_tests::brief" not in C._dispatch_get_all_op_names()


def test_a_script_graph_can_be_rewritten_and_run():
    module = tests.nets.torchscript("script")(nn.Tanh())
    graph = module.forward.inlined_graph
    C._jit_pass_erase_shape_information(graph)
    assert torch.equal(C._create_function_from_graph("forward", graph)(module._c, ones(2)), ones(2).tanh())


def test_an_excluded_dispatch_key_can_be_let_in_again():
    key = C.DispatchKey.Conjugate
    with C._SetExcludeDispatchKeyGuard(key, True):
        with C._SetExcludeDispatchKeyGuard(key, False):
            assert not C._dispatch_tls_is_dispatch_key_excluded(key)
        assert C._dispatch_tls_is_dispatch_key_excluded(key)


@needs_jit
def test_a_failed_trace_leaves_torchscript_no_address_of_a_freed_operator():
    with pytest.raises(analyzer.AnalysisError):
        analyzer.analyze(tests.nets.Net(lambda m, x: x.view(x.size(0), 8 / 4, -1)), ones(2, 8), tracer="jit")
    gc.unfreeze()  # or get_objects would leave out the older ones
    gc.collect()
    known = {address for address, name in torch.jit._builtins._get_builtin_table().items() if "flop_analyzer" in name}
    assert known and known <= {id(item) for item in gc.get_objects() if type(item) is type(len)}


def test_replicate_lives_in_this_module():
    from torch.distributed._composable.replicate import DDP

    assert objects.is_replicated_class(DDP)


def test_flex_attention_checks_its_device_in_a_function_of_this_name():
    from torch.nn.attention import flex_attention

    assert callable(flex_attention._validate_device)
    assert objects.EXPORT_GUARDS == "_guards_fn" and objects.UNCOPIED_PACKAGES


META = ones(3, device="meta")
ERRORS = [
    (clues.WANTS_AUTOGRAD, lambda: ones(()).backward()),
    (clues.READS_MEMORY, lambda: C._set_throw_on_mutable_data_ptr(tensor := hollow(2)) or tensor.data_ptr()),
    (clues.WANTS_VALUES, lambda: META.sum().item()),
    (clues.ABOUT_DEVICES, lambda: META + ones(3)),
    (clues.ABOUT_SHAPES, lambda: ones(2) + ones(3)),
    (clues.BATCH_OF_ONE, lambda: nn.BatchNorm1d(3)(ones(1, 3))),
    (clues.NO_BATCH_DIMENSION, lambda: nn.BatchNorm2d(3)(ones(3, 2, 2))),
    (clues.TORCHSCRIPT_CAUSE, lambda: tests.nets.torchscript("script")(nn.Linear(4, 5))(ones(3))),
]


@pytest.mark.parametrize(("pattern", "fail"), ERRORS)
def test_torch_still_words_its_errors_so(pattern, fail):
    with pytest.raises(Exception, match=pattern):
        fail()


def test_a_kernel_under_an_unused_key_sees_calls_inside_composite_operators():
    seen, key = [], C._parse_dispatch_key("DeferredInit")
    with C._IncludeDispatchKeyGuard(key):
        assert C._dispatch_tls_local_include_set().has(key)
    assert C._dispatch_has_kernel_for_dispatch_key("aten::relu", key) is False

    def body(m, x):
        with torch.autocast("cuda", torch.float16):
            seen.append(nn.functional.cross_entropy(x.half(), x).dtype)

    analyzer.analyze(tests.nets.Net(body), ones(2, 3), device="cuda")
    assert seen == [torch.float32]


def test_the_cpus_index_is_handed_on_like_a_gpus():
    carrier = torch.device("cpu", 64)
    tensor = Tensor._make_wrapper_subclass(Hollow, (2,), device=carrier)
    assert (tensor.device, tensor.to(carrier) is tensor) == (carrier, True)


def test_the_default_device_and_an_autocast_blocks_switch_can_be_read():
    from torch.utils import _device

    with modes.function_modes_restored():
        torch.set_default_device("meta")
        assert (_device.CURRENT_DEVICE.type, torch.ones in _device._device_constructors()) == ("meta", True)
    assert [torch.autocast("cpu", enabled=is_on)._enabled for is_on in (True, False)] == [True, False]
    assert (ones(2)[:1]._is_view(), ones(2)._is_view()) == (True, False)


# Each with its first arguments, which are passed by position.
CUDA_OPERATORS = {
    "_softmax_backward_data": "grad_output output dim input_dtype",
    "_log_softmax_backward_data": "grad_output output dim input_dtype",
    "_fused_rms_norm_backward": "grad_out input normalized_shape rstd weight output_mask",
    "_thnn_fused_gru_cell": "input_gates hidden_gates hx input_bias hidden_bias",
    "_thnn_fused_lstm_cell": "input_gates hidden_gates cx input_bias hidden_bias",
    "_scaled_dot_product_attention_math": "query key value attn_mask dropout_p is_causal",
    "_scaled_dot_product_flash_attention_backward": """
        grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k dropout_p is_causal
    """,
    "_scaled_dot_product_efficient_attention_backward": """
        grad_out_ query key value attn_bias out logsumexp philox_seed philox_offset dropout_p grad_input_mask is_causal
    """,
    "_cudnn_rnn_backward": """
        input weight weight_stride0 weight_buf hx cx output grad_output grad_hy grad_cy mode hidden_size proj_size
        num_layers batch_first dropout train bidirectional batch_sizes dropout_state reserve output_mask
    """,
}


@pytest.mark.parametrize("name", CUDA_OPERATORS)
def test_cudas_operators_are_declared(name):
    if name == "_fused_rms_norm_backward" and not hasattr(aten, "_fused_rms_norm"):
        pytest.skip("this torch has no fused RMS norm")
    expected = CUDA_OPERATORS[name].split()
    assert [argument.name for argument in getattr(aten, name).default._schema.arguments][: len(expected)] == expected


PACKAGE = Path(analyzer.__file__).parent


# Private by their spelling, but Python's or our own.
def lacking(owner, names):
    return [name for name in names.split() if not hasattr(owner, name)]


@pytest.fixture
def job_of_four():
    fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    if reason := fake_mesh.why_no_fake_mesh():
        pytest.skip(reason)
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=fake_pg.FakeStore())
    yield torch.distributed.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    torch.distributed.destroy_process_group()


def test_what_a_copy_of_fully_shards_state_reads_and_sets(job_of_four):
    """Setting a name that torch has dropped would raise nothing."""
    from torch.distributed import _composable_state
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard import _fsdp_state
    from torch.distributed.tensor import _api
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    layer = parallelize_module(nn.Linear(4, 8), job_of_four["tensor"], ColwiseParallel())
    state = _fsdp_state._get_module_fsdp_state(fully_shard(layer, mesh=job_of_four["data"]))
    layer(torch.ones(3, 4))
    [group] = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    weight = group.fsdp_params[0]
    assert lacking(state, "_device_handle _modules_to_run_forward") == []
    assert lacking(group, "_all_gather_comm _reduce_scatter_comm") == []
    assert lacking(weight, "_module_info _setattr_on_modules _sharding_spec _unsharded_param") == []
    assert len(lacking(weight, "_tp_spec _unsharded_dtensor_spec")) < 2  # the later one follows the dtype by itself
    assert (tuple(weight._orig_size), weight._sharded_param_data.numel()) == ((4, 4), 8)
    assert isinstance(shard := weight.sharded_param, _api.DTensor)
    assert (shard._local_tensor.shape, shard._spec.shape) == ((2, 4), (8, 4))
    assert callable(_composable_state._insert_module_state)


def test_what_tells_how_a_module_is_replicated(job_of_four):
    from torch.distributed._composable import replicate
    from torch.distributed._shard.sharded_tensor import ShardedTensor

    state = replicate.state(layer := replicate(nn.Linear(4, 8), bucket_cap_mb=3))
    assert (state._init_kwargs["bucket_cap_mb"], list(state._init_args[1]), state._comm_hook_args) == (3, [], [])
    layer(torch.ones(3, 4))
    assert (len(state._param_list), state._ddp._comm_hooks) == (2, [])
    assert ShardedTensor.__module__.startswith(objects.SHARDING_PACKAGES)


def test_what_a_mesh_without_a_job_is_made_of(job_of_four):
    from torch.distributed.tensor import DTensor, _collective_utils
    from torch.distributed.tensor.parallel import ParallelStyle, loss

    c10d, group = torch._C._distributed_c10d, job_of_four["data"].get_group()
    assert lacking(c10d, "_register_process_group _unregister_process_group") == []
    assert lacking(c10d.ProcessGroup, "_set_default_backend _register_backend _set_group_name") == []
    assert getattr(c10d.FakeProcessGroup, "_create_internal", c10d.FakeProcessGroup)(0, 3).size() == 3
    assert job_of_four["data"]._dim_group_names == [group.group_name]
    assert torch.distributed.distributed_c10d._resolve_process_group(group.group_name) is group
    assert lacking(_collective_utils, "get_rank get_group_rank") == []
    assert lacking(loss, "_enable_custom_loss_ops _disable_custom_loss_ops") == []
    assert isinstance(DTensor._op_dispatcher._custom_op_handlers, dict)
    assert torch.ops._c10d_functional.all_reduce.default._opname == "all_reduce"
    assert ParallelStyle.__abstractmethods__ == {"_apply"}


def test_a_dispatch_key_can_be_left_out_for_a_block():
    key = torch._C.DispatchKey.Python
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        assert torch._C._dispatch_tls_is_dispatch_key_excluded(key)
    assert not torch._C._dispatch_tls_is_dispatch_key_excluded(key)


NOT_TORCHS = {
    "_apply",  # the method that a style of tensor parallelism has to have
    "_active_params",
    "_ties",
    "_quantized",
    "_replace",
    "_fields",
    "_asdict",
    "_getframe",
    "_tally",
    "_adopt",
    "_model",
    "_aim",
    "_place",
    "_note_kinds",
    "_call",
    "_build",
    "_copy_cached",
    "_leads_to_copy",
    "_thread",  # Python's
    "_use_default_values",  # diffusers'
    "_keep_in_fp32_modules",  # from here on, transformers'
    "_keep_in_fp32_modules_strict",
    "_defaults",
    "_sample",
    "_tp_plan",
}
LOOK_UP = re.compile(r"(attr|getter|caller|\.get|\.pop)$")
OUR_OBJECTS = {"self", "cls", "Copier", "guarded_interrupts", "in_dict"}


def private_names(source):
    """Private attributes of objects that are not ours, private imports, and such names looked up by their text."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in OUR_OBJECTS:
            found.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            found.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            found.update(part for alias in node.names for part in alias.name.split("."))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch\.[\w.]+", str(node.value)):
            found.update(node.value.split("."))
        elif isinstance(node, ast.Subscript) or (isinstance(node, ast.Call) and LOOK_UP.search(ast.unparse(node.func))):
            keys = [node.slice] if isinstance(node, ast.Subscript) else node.args
            found.update(str(key.value) for key in keys if isinstance(key, ast.Constant))
    return {name for name in found if re.match("_[a-zA-Z]", name)} - NOT_TORCHS


def test_the_guard_sees_every_spelling():
    source = "import torch._a; from torch._b import _c; m._d.items(); torch.x._e(); getattr(m, '_f'); v['_g']; self._h"
    assert private_names(source) == {"_a", "_b", "_c", "_d", "_e", "_f", "_g"}


def test_private_names_are_used_in_one_folder_and_tested_here():
    tested, stray = set(re.findall(r"\w+", Path(__file__).read_text())), {}
    for path in PACKAGE.rglob("*.py"):
        names = private_names(path.read_text(encoding="utf-8"))
        names -= tested if path.parent.name == "torch_internals" else set()
        stray |= {str(path.relative_to(PACKAGE)): names} if names else {}
    assert stray == {}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("_scaled_dot_product_flash_attention", "query key value dropout_p is_causal return_debug_mask scale"),
        ("_scaled_dot_product_efficient_attention", "attn_bias compute_log_sumexp dropout_p is_causal scale"),
        ("_native_multi_head_attention", "proj_weight proj_bias mask need_weights average_attn_weights mask_type"),
        ("_masked_softmax", "self mask dim mask_type"),
        ("_softmax", "self dim half_to_float"),
        ("_log_softmax", "self dim half_to_float"),
        ("_local_scalar_dense", "self"),
        ("_to_copy", "self dtype layout device pin_memory non_blocking memory_format"),
    ],
)
def test_the_operators_that_kernels_are_listed_by_end_in_these_arguments(name, arguments):
    assert " ".join(argument.name for argument in getattr(aten, name).default._schema.arguments).endswith(arguments)


@pytest.mark.gpu
def test_a_tensor_on_a_gpu_makes_its_context():
    ones(1, device="cuda:0")
    assert C._cuda_hasPrimaryContext(0) and gpu_state.has_context(torch.device("cuda", 0))


def test_dynamo_leaves_a_hidden_function_alone():
    def hidden(x):
        return x + torch.compiler.is_dynamo_compiling()

    def shown(x):
        return x + torch.compiler.is_dynamo_compiling()

    assert hasattr(C._dynamo.eval_frame, "skip_code") or C._dynamo.eval_frame._FrameExecStrategy(
        C._dynamo.eval_frame._FrameAction.SKIP, C._dynamo.eval_frame._FrameAction.DEFAULT
    )
    modes.hide_from_dynamo(hidden)
    assert [torch.compile(function, backend="eager")(ones(())).item() for function in (hidden, shown)] == [1, 2]


@pytest.mark.parametrize("key", ["CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"])
def test_a_python_body_is_found_under_any_key(key):
    with torch.library._scoped_library("bodies", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, key)
        assert dispatcher.python_body(torch.ops.bodies.twice.default, "cpu")(ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("second", [torch.float32, torch.bfloat16])
def test_the_body_of_fsdps_compiled_copy_does_what_it_does(second):
    gradients, expected = [torch.tensor([1.0, 2, 3]), torch.tensor([4, 5], dtype=second)], [[1, 2, 4], [3, 0, 5]]
    name, out = "fsdp::chunk_cat_mixed_dtype", torch.empty(2, 3)
    fsdp.body_of_compiled_copy(name, {})(gradients, 0, 2, out=out)
    assert out.tolist() == expected and fsdp.body_of_compiled_copy(name, {"num_leading_dims": [0, 1]}) is None
    if hasattr(torch.ops.fsdp, "chunk_cat_mixed_dtype"):  # in an older torch, FSDP itself calls _chunk_cat
        torch.ops.fsdp.chunk_cat_mixed_dtype(gradients, 0, 2, out=out.zero_())
        assert out.tolist() == expected


def test_a_collectives_result_is_wrapped_by_an_operator_or_in_python():
    from torch.distributed import _functional_collectives as collectives

    names = collectives._maybe_wrap_tensor.__code__.co_names
    assert ("_wrap_tensor_autograd" in names) != ("AsyncCollectiveTensor" in names)
    assert ("_wrap_tensor_autograd" in names) == hasattr(collectives, "_wrap_tensor_autograd")
