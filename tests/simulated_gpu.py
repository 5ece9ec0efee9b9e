"""Make a CPU pose as a GPU, so that the CUDA branches run, with real numbers, where there is none.

Each storage is marked as on the host or on the device, and what CUDA would refuse or wait for is an error:
mixing the two, a host tensor in an NCCL collective, or reading the device within a step. This says nothing
about CUDA's kernels, streams or memory. tests/test_gpu.py does.
"""

import os
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

FACTORIES = "arange empty eye full ones tensor zeros empty_like ones_like zeros_like"
# Their results, or the sizes of those, go to the host.
READING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}

state = SimpleNamespace(device=0, in_step=False, host_groups=set())


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def placed(tensor, device):
    tensor.untyped_storage().on_device = device
    return tensor


def names_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def wait(cause):
    if state.in_step:
        raise RuntimeError(f"the step waits for the device in {cause}")


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        device = any(map(on_device, tensors))
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
            nccl = group.group_name not in state.host_groups
            if name != "barrier" and any(on_device(each) != nccl for each in tensors):
                raise RuntimeError(f"{name} over {'NCCL' if nccl else 'gloo'} got a tensor of the other kind")
            return func(*args, **kwargs)
        if name == "copy_":
            if on_device(args[0]) != on_device(args[1]) and not any(args[2:]):
                wait("a blocking copy")
            return func(*args, **kwargs)
        if device and any(each.dim() and not on_device(each) for each in tensors):
            raise RuntimeError(f"{name} got tensors on the host and on the device")
        masks = name == "index" and any(each.dtype == torch.bool for each in tensors[1:])
        unsized = name == "repeat_interleave" and "output_size" not in kwargs
        if device and (name in READING or masks or unsized):
            wait(name)
        if func is torch.ops.aten.addmm.dtype_out:
            return kwargs["out"].copy_(args[0] + args[1].float() @ args[2].float())
        result = func(*args, **kwargs)
        if name == "_grouped_mm" and result.dim() == 3:  # some GPUs do not write an empty group's product
            result[args[2].diff(prepend=args[2].new_zeros(1)) == 0] = torch.nan
        if device or not tensors:  # torch's own code makes tensors beside its inputs
            for each in tree_leaves(result):
                if isinstance(each, Tensor):
                    placed(each, True)
        return result


def factory(real):
    def make(*args, device=None, pin_memory=False, **kwargs):
        if str(device) == "meta":
            return real(*args, device=device, **kwargs)
        like = isinstance(args[0], Tensor) and on_device(args[0]) if args else False
        if real.__name__ == "tensor" and device is not None and names_gpu(device):
            wait("torch.tensor")
        return placed(real(*args, **kwargs), like if device is None else names_gpu(device))

    return make


def patch_tensors():
    real_to, real_type = Tensor.to, Tensor.type

    def to(self, *args, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is None or names_gpu(device) == on_device(self):
            return real_to(self, dtype or self.dtype)
        if not non_blocking:
            wait("a blocking copy")
        return placed(real_to(self, dtype or self.dtype, copy=True), names_gpu(device))

    def type_(self, *args):
        result = real_type(self, *args)
        return result.replace("torch.", "torch.cuda.") if not args and on_device(self) else result

    def tolist(self):
        if on_device(self):
            wait("tolist")
        return torch._C.TensorBase.tolist(self)

    def numpy(self):
        assert not on_device(self), "NumPy cannot see the device"
        return torch._C.TensorBase.numpy(self)

    def device(self):
        return (
            torch.device("cuda", state.device)
            if on_device(self)
            else torch._C.TensorBase.device.__get__(self)
        )

    Tensor.to, Tensor.type, Tensor.tolist, Tensor.numpy = to, type_, tolist, numpy
    Tensor.cuda, Tensor.cpu = lambda self: self.to("cuda"), lambda self: self.to("cpu")
    Tensor.pin_memory = Tensor.clone
    Tensor.device, Tensor.is_cuda = property(device), property(on_device)
    Tensor.is_cpu = property(lambda self: not on_device(self))
    Tensor.new_empty = factory(Tensor.new_empty)
    for name in FACTORIES.split():
        setattr(torch, name, factory(getattr(torch, name)))


def flash_scores(q, k, bounds, scale, window_size_left, **_):
    """[heads, tokens, tokens]"""
    at = torch.arange(len(q), device="cuda")
    document, behind = (at[:, None] >= bounds).sum(1), at[:, None] - at
    reach = window_size_left if window_size_left >= 0 else len(q)
    is_seen = (document[:, None] == document) & (behind >= 0) & (behind <= reach)
    return (by_head(q, q) @ by_head(k, q).mT * scale).masked_fill(~is_seen, -torch.inf)


def by_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)


def flash_forward(q, k, v, bounds, *_, **options):
    scores = flash_scores(q, k, bounds, **options)
    out = (scores.softmax(-1) @ by_head(v, q)).transpose(0, 1).to(q.dtype).contiguous()
    return out, scores.logsumexp(-1), None, None, None


def flash_backward(grad, q, k, v, out, log_z, bounds, *_, **options):
    """Like the real kernel, it takes the probabilities from `log_z` and their mean gradient from `out`."""
    probs, grad = (flash_scores(q, k, bounds, **options) - log_z[..., None]).exp(), by_head(grad, q)
    by_score = probs * (grad @ by_head(v, q).mT - (grad * by_head(out, q)).sum(-1, keepdim=True))
    by_score = by_score * options["scale"]
    grads = by_score @ by_head(k, q), by_score.mT @ by_head(q, q), probs.mT @ grad
    return [
        each.unflatten(0, (x.shape[1], -1)).sum(1).transpose(0, 1).to(x.dtype)
        for each, x in zip(grads, (q, k, v), strict=True)
    ]


class Event:
    def __init__(self, **_):
        self.at = None

    def record(self):
        self.at = time.perf_counter()

    def synchronize(self):
        assert self.at is not None

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


def patch_cuda():
    torch.backends.cuda.can_use_flash_attention = lambda _: True
    torch.ops.aten._flash_attention_forward = flash_forward
    torch.ops.aten._flash_attention_backward = flash_backward
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        set_device=lambda device: setattr(state, "device", getattr(device, "index", device)),
        current_device=lambda: state.device,
        current_stream=lambda: None,
        synchronize=lambda: wait("synchronize"),
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda **_: True,
        get_device_name=lambda _: "NVIDIA H100 80GB HBM3",
        get_device_properties=lambda _: SimpleNamespace(total_memory=80 * 10**9),
        get_device_capability=lambda _: (9, 0),
        max_memory_allocated=lambda: 10**9,
        Event=Event,
    )


def patch_groups():
    real_init, real_new = dist.init_process_group, dist.new_group

    def init_process_group(backend, **kwargs):
        assert backend == "nccl" and state.device == int(os.environ.get("LOCAL_RANK", 0))
        real_init("gloo", **kwargs)

    def new_group(*args, **kwargs):
        group = real_new(*args, **kwargs)
        if kwargs.get("backend") == "gloo" and isinstance(group, dist.ProcessGroup):
            state.host_groups.add(group.group_name)
        return group

    def device_for_objects(group=None):
        return "cpu" if group and group.group_name in state.host_groups else "cuda"

    dist.init_process_group, dist.new_group = init_process_group, new_group
    dist.Work.wait = _disable_current_modes()(dist.Work.wait)  # gloo copies from buffers of its own
    dist.distributed_c10d._get_object_coll_device = device_for_objects


def strict(method):
    def run(*args):
        state.in_step = True
        try:
            return method(*args)
        finally:
            state.in_step = False

    return run


def install(may_wait=False):
    from hydratron.model.parallel import ParallelModel
    from hydratron.train.step import TrainStep

    patch_tensors()
    patch_cuda()
    patch_groups()
    if not may_wait:
        ParallelModel.split, TrainStep.run = strict(ParallelModel.split), strict(TrainStep.run)
    Rules().__enter__()
