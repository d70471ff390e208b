import pytest
import torch

from omnistage_runtime.engines.qwen_omni import waveform
from omnistage_runtime.engines.qwen_omni.kernels.waveform import snake

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize(("rows", "samples", "channels", "zeros"), [(3, 50, 96, 54), (1, 7, 5, 0)])
def test_it_activates_and_pads_as_torch_does(rows, samples, channels, zeros, dtype, assert_close):
    hidden = torch.randn(rows, channels, samples, dtype=dtype).mT
    values = 3 * torch.randn(3, channels, dtype=dtype)
    exact = waveform.snake(hidden.double(), waveform.Snake(*values.double()), zeros)
    assert_close(snake(hidden, waveform.Snake(*values), zeros), exact)
