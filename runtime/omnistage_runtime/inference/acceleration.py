"""Which of CUDA graphs, `torch.compile`, Triton kernels and oneDNN a model uses on its device."""

import os
from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor

from omnistage_runtime.inference.cuda_graphs import CudaGraphRunner, TensorFunction
from omnistage_runtime.inference.onednn import prepack

Function = TypeVar("Function", bound=Callable[..., object])


def runs_triton(device: torch.device) -> bool:
    """Triton runs on a GPU. On a CPU, it runs only in its interpreter, for tests."""
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


class Acceleration:
    """Each is used only if it is asked for and the device can run it."""

    def __init__(
        self,
        device: torch.device,
        *,
        cuda_graphs: bool,
        compile: bool,
        triton_kernels: bool,
        onednn: bool = False,
    ) -> None:
        is_cuda = device.type == "cuda"
        self.device = device
        self.graphs = cuda_graphs and is_cuda
        self.compiled = compile and is_cuda
        self.kernels = triton_kernels and runs_triton(device)
        self._onednn = onednn

    def prepack(self, weight: Tensor) -> Tensor:
        """The weight of a linear layer, in the layout that `onednn.linear` is fastest with."""
        return prepack(weight) if self._onednn else weight

    def compile(self, function: Function) -> Function:
        """Compiles `function`, whose first argument must have the batch as its first dimension."""
        if not self.compiled:
            return function
        # Tuning each kernel triples the compile time, and pays off only for a batch of one.
        compiler = partial(torch.compile, function, fullgraph=True, dynamic=False)
        many, one = (compiler(options={"coordinate_descent_tuning": on}) for on in (False, True))

        def call(batch: Tensor, *others: object) -> object:
            # Each model and batch size is a recompile. torch keeps this limit per thread.
            torch._dynamo.config.recompile_limit = 256
            return (one if len(batch) == 1 else many)(batch, *others)

        return cast(Function, call)

    def on_device(self, function: TensorFunction) -> TensorFunction:
        """Wraps `function` to take tensors from any device, as a CUDA graph if those are on.

        The next call may overwrite the tensors that a call returns.
        """
        if self.graphs:
            return CudaGraphRunner(function, self.device)
        return lambda *inputs: function(*(tensor.to(self.device) for tensor in inputs))
