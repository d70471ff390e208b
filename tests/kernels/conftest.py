"""The kernels run on a CUDA device, or with TRITON_INTERPRET=1 in Triton's interpreter."""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def _where_triton_runs():
    if not INTERPRETED and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or TRITON_INTERPRET=1")


@pytest.fixture
def on_device():
    torch.manual_seed(0)
    with torch.device("cpu" if INTERPRETED else "cuda"):
        yield


@pytest.fixture(params=["float32", "half"])
def dtype(request):
    """The interpreter cannot compute in bfloat16."""
    half = torch.float16 if INTERPRETED else torch.bfloat16
    return half if request.param == "half" else torch.float32


@pytest.fixture
def assert_close(dtype):
    """Compares with a result in float64, relative to the largest value in that."""

    def check(found, exact):
        tolerance = max(1e-5, 4 * torch.finfo(dtype).eps) * float(exact.abs().max())
        assert found.dtype == dtype
        torch.testing.assert_close(found.double(), exact, atol=tolerance, rtol=0)

    return check
