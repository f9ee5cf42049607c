"""A GPU that is not there: CPU tensors that call themselves cuda:0, and obey CUDA's rules on where tensors may meet.

It finds a tensor on the wrong device, and a wait for the device. It says nothing of kernels, NCCL or speed.
"""

import contextlib
import traceback
import types

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
# These bring a value to the host, or make a tensor whose shape depends on one.
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "masked_select"}
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "backward", "grad"}
INDEXING = {"__getitem__", "__setitem__"}


def on_gpu(value):
    """The mark is on the storage, so that views and parameters share it."""
    return isinstance(value, torch.Tensor) and getattr(value.untyped_storage(), "on_gpu", False)


def mark(values):
    for value in tree_leaves(values):
        if isinstance(value, torch.Tensor):
            value.untyped_storage().on_gpu = True
    return values


def is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # for each, the names of the functions that led to it

    def wait(self):
        self.waits.append([frame.name for frame in traceback.extract_stack()])

    def move(self, name, tensor, args, kwargs):
        if name == "to":
            like = args[0] if args and isinstance(args[0], torch.Tensor) else None
            if like is not None:
                args = (GPU if on_gpu(like) else CPU, like.dtype)
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **options)
        else:
            device, dtype, non_blocking, memory_format = GPU if name == "cuda" else CPU, None, False, None
        to_gpu = on_gpu(tensor) if device is None else device.type == "cuda"
        crosses = to_gpu != on_gpu(tensor)
        if crosses and not (to_gpu and non_blocking):
            self.wait()
        options = {"memory_format": memory_format} if memory_format else {}
        moved = tensor.to(dtype or tensor.dtype, copy=crosses or kwargs.get("copy", False), **options)
        return mark(moved) if to_gpu else moved

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and on_gpu(args[0]):
            pretended = {"device": GPU, "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", "")
            return pretended[attribute] if attribute in pretended else mark(function(*args))
        if name in ("to", "cuda", "cpu"):
            return self.move(name, args[0], args[1:], kwargs)
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)

        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        any_on_gpu = any(map(on_gpu, tensors))
        if any_on_gpu:
            self.check(name, tensors)
        device = kwargs.get("device")
        if device is not None:
            kwargs = kwargs | {"device": CPU if is_cuda(device) else device}
        result = function(*args, **kwargs)
        if is_cuda(device) and name in ("tensor", "as_tensor"):
            if not any_on_gpu:
                self.wait()
            result = result.clone()
        if name == "copy_":
            return result
        return mark(result) if is_cuda(device) or (device is None and any_on_gpu) else result

    def check(self, name, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        on_host = [tensor for tensor in tensors if not on_gpu(tensor) and tensor.ndim]
        if name in INDEXING and on_gpu(tensors[0]):  # an index may be on the host, and is then copied
            if on_host or any(tensor.dtype == torch.bool for tensor in tensors[1:]):
                self.wait()
        elif on_host and name not in MAY_MIX:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
        if name in WAITS:
            self.wait()


@contextlib.contextmanager
def simulated_gpu(capability=8, memory=40e9):
    mode, engine, autocast = SimulatedGpu(), torch.autograd._engine_run_backward, torch.autocast.__init__
    loader = torch.utils.data.DataLoader.__init__

    def backward(*args, **kwargs):
        with mode:  # torch leaves a mode while it handles a call, and recomputation happens within this one
            return engine(*args, **kwargs)

    card = types.SimpleNamespace(name="simulated", total_memory=memory)
    answers = {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "is_current_stream_capturing": False,
        "get_device_name": card.name,
        "get_device_properties": card,
        "get_device_capability": (capability, 0),
        "mem_get_info": (memory, memory),
        "memory_reserved": 0,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.cuda, "default_generators", (torch.default_generator,))
        patch.setattr(torch.cuda, "manual_seed_all", lambda _: None)
        patch.setattr(torch.autograd, "_engine_run_backward", backward)
        patch.setattr(torch.autocast, "__init__", lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k))
        patch.setattr(torch.accelerator, "is_available", lambda: False)
        patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
        patch.setitem(torch.utils.checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: x.shape)
        patch.setattr(torch.utils.checkpoint, "_infer_device_type", lambda *_: "cpu")
        patch.setattr(torch.utils.data.DataLoader, "__init__", lambda *a, **k: loader(*a, **k | {"pin_memory": False}))
        with mode:
            yield mode
