"""The CUDA-only branches on fake CUDA tensors, where a wrong schema, dtype or device fails without a GPU.

Autograd's engine and FSDP's streams need a real CUDA context. So backward functions are called directly, and FSDP's
NCCL path runs on fake CPU tensors in a fake process group.
"""

import inspect
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from compile_kernels import ARGUMENT_TYPES
from helpers import Config, make_random_sequences
from torch._subclasses import FakeTensorMode

import shard
from batch import Batch, token_logps
from bench.memory import MODEL_CONFIGS, describe_gpus, plan_run, track_peak_bytes
from inference import model_runner
from inference.cache_size import PromptSize
from inference.engine import InferenceEngine
from inference.inference_model import build_inference_model, sync_weights
from inference.sampler import SamplingParams
from inference.sequence import Request
from ops import decode_kernel, hardware
from ops.attention import FlashAttention, build_varlen_metadata
from ops.cuda_graph import CudaGraphCache
from ops.logprobs import ChunkedLogprobs
from packing import Row, build_tree
from pretrained.architecture import read_architecture
from train_dpo import Settings as DpoSettings

CUDA = torch.device("cuda", 0)
ARCH = read_architecture(MODEL_CONFIGS["Llama 3.2 1B"] | {"num_hidden_layers": 2, "vocab_size": 1024})
HYBRID_ARCH = read_architecture(MODEL_CONFIGS["Qwen3.5 9B"] | {"num_hidden_layers": 4, "vocab_size": 1024})
POINTER_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


@pytest.fixture
def fake_cuda(monkeypatch):
    """A fake tensor has no values, so reading one back to the host raises, as does mixing devices."""
    monkeypatch.setattr(hardware, "described_hardware", describe_gpus(1, 80))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr("ops.dtensor.get_device", lambda: CUDA)
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield


def build_fake_model(arch=ARCH, **settings):
    cfg = Config(dtype="bfloat16", compile=False, micro_batch_tokens=512, rollout_tokens=10**5, **settings)
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        model = shard.build_meta_model(cfg, arch, frozen=False)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            fake_tensor = torch.empty(parameter.shape, dtype=parameter.dtype, device=CUDA)
            setattr(module, name, torch.nn.Parameter(fake_tensor, parameter.requires_grad))
    model.rope_init(CUDA)
    return cfg, model


@pytest.mark.parametrize("settings", [{}, dict(lora_rank=4), dict(arch=HYBRID_ARCH)])
@pytest.mark.parametrize("sequence_count", [0, 6])
def test_training_forward_reads_nothing_back(fake_cuda, settings, sequence_count):
    _, model = build_fake_model(**settings)
    batch = Batch([Row(0, make_random_sequences(0)[:sequence_count])], CUDA)
    with torch.no_grad():
        logps, entropy = token_logps(model, batch, entropy=True)
    assert (logps.device, logps.dtype, logps.shape) == (CUDA, torch.float32, batch.labels.shape)


def run_forward_and_backward(function, inputs, make_grad_outputs):
    """The gradients that a torch.autograd.Function returns for its tensor inputs."""
    ctx = SimpleNamespace(needs_input_grad=[True] * len(inputs), set_materialize_grads=lambda _: None)
    ctx.save_for_backward = lambda *tensors: setattr(ctx, "saved_tensors", tensors)
    gradients = function.backward(ctx, *make_grad_outputs(function.forward(ctx, *inputs)))
    assert len(gradients) == len(inputs)
    return [gradient for gradient in gradients if gradient is not None]


def describe_tensors(tensors):
    return [(tensor.device, tensor.dtype, tensor.shape) for tensor in tensors]


@pytest.mark.parametrize("sliding_window", [None, 50])
def test_flash_attention_matches_torchs_schemas(fake_cuda, sliding_window):
    tree = build_tree([sequence.ids for sequence in make_random_sequences(0)], [False] * 6)
    metadata = build_varlen_metadata(tree, np.arange(len(tree.tokens)), CUDA)
    for cu_seqlens in (metadata.cu_seqlens_q, metadata.cu_seqlens_k):
        assert (cu_seqlens.device, cu_seqlens.dtype) == (CUDA, torch.int32)
    qkv = [torch.empty(len(tree.tokens), heads, 64, dtype=torch.bfloat16, device=CUDA) for heads in (8, 2, 2)]
    gradients = run_forward_and_backward(FlashAttention, [*qkv, metadata, sliding_window], lambda output: [output])
    assert describe_tensors(gradients) == describe_tensors(qkv)


@pytest.mark.parametrize("has_entropy_loss", [False, True])
def test_head_backward_stays_on_the_device(fake_cuda, has_entropy_loss):
    hidden = torch.empty(10, 64, dtype=torch.bfloat16, device=CUDA)
    weight = torch.empty(1024, 64, device=CUDA)
    labels = torch.empty(10, dtype=torch.int64, device=CUDA)

    def make_grad_outputs(outputs):
        return outputs if has_entropy_loss else (outputs[0], None)

    gradients = run_forward_and_backward(ChunkedLogprobs, [hidden, weight, labels, True, False], make_grad_outputs)
    assert describe_tensors(gradients) == describe_tensors([hidden, weight])


class CheckedKernel:
    """Checks a Triton launch against the signature with which compile_kernels.py compiles that kernel."""

    def __init__(self, kernel):
        self.signature = inspect.signature(kernel.fn)
        self.launch_count = 0

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *args, num_warps, num_stages=None, **constants):
        self.launch_count += 1
        for name, value in self.signature.bind(*args, **constants).arguments.items():
            if name in constants or name in ARGUMENT_TYPES["i32"]:
                assert isinstance(value, int), name
            else:
                assert value.device == CUDA, name
                assert name in ARGUMENT_TYPES[POINTER_TYPES[value.dtype]], name


@pytest.mark.parametrize("arch, lora_rank", [(ARCH, 0), (ARCH, 4), (HYBRID_ARCH, 4)])
@pytest.mark.parametrize("params", [SamplingParams(), SamplingParams(0.7), SamplingParams(1.0, 20, 0.9)])
@torch.no_grad()
def test_decode_step_can_be_captured_in_a_cuda_graph(fake_cuda, monkeypatch, arch, lora_rank, params):
    """Capturing forbids a read back to the host and a data-dependent shape, and so does a fake tensor."""
    kernels = {
        name: CheckedKernel(getattr(decode_kernel, name)) for name in ("attend_kernel", "merge_and_store_kernel")
    }
    for name, kernel in kernels.items():
        monkeypatch.setattr(decode_kernel, name, kernel)
    monkeypatch.setattr(model_runner, "read_sampled", lambda token_ids, logps: describe_tensors([token_ids, logps]))
    monkeypatch.setattr(CudaGraphCache, "capture", lambda self, function: lambda: None)

    cfg, policy = build_fake_model(arch, lora_rank=lora_rank)
    inference_model = build_inference_model(cfg, policy)
    assert inference_model.use_triton and inference_model.transformer.arch.fused
    sync_weights(inference_model.transformer, policy)
    engine = InferenceEngine(cfg.replace(**params._asdict()), inference_model, [PromptSize(3, 87, 87)], stop_ids=[])
    scheduler = engine.scheduler
    runner = engine.runner
    sequences = []
    for i in range(3):  # the first prefill computes the whole prompt, and the others read a cached block
        sequences.append(engine.add_request(Request(np.arange(3, 90), (i,))))
        expected = [(CUDA, torch.int64, (1, 1)), (CUDA, torch.float32, (1, 1))]
        assert runner.prefill(scheduler.schedule_prefill()) == expected
        scheduler.append_tokens(sequences[-1], [5], [0.0])
    scheduler.allocate_or_preempt()
    for _ in range(2):  # a capture, then a replay
        assert runner.decode(sequences) == [(CUDA, torch.int64, (3, 16)), (CUDA, torch.float32, (3, 16))]
    assert [kernel.launch_count for kernel in kernels.values()] == [len(arch.window_by_layer)] * 2
    engine.close()
    assert len(inference_model.cuda_graphs.entries) == (0 if arch.deltanet else 1)  # recurrent states move


def test_graph_capture_frees_cached_memory_first_and_ends_on_an_error(monkeypatch):
    calls = []
    graph = mock.Mock()
    graph.capture_begin.side_effect = lambda *args, **options: calls.append("begin")
    graph.capture_end.side_effect = graph.capture_end_pre.side_effect = lambda: calls.append("end")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("empty_cache"))
    for name in ("Stream", "stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", None)
    monkeypatch.setattr(torch._C, "_host_emptyCache", mock.Mock(), raising=False)
    with pytest.raises(ZeroDivisionError):
        CudaGraphCache().capture(lambda: 1 / 0)
    assert calls == ["empty_cache", "begin", "end"]


@pytest.mark.parametrize(
    "settings", [dict(reshard_after_forward=False), dict(reshard_after_forward=True, lora_rank=4, quantize=True)]
)
def test_fsdp_step_with_its_native_collectives(settings):
    """As under NCCL: without the replacements for gloo."""
    gpus = describe_gpus(2, 80)
    cfg, plan = plan_run(DpoSettings(compile=False, micro_batch_tokens=256, **settings), ARCH, gpus, 256)
    assert 0 < track_peak_bytes(cfg, plan, ARCH, gpus) <= plan.get_peak_bytes()
