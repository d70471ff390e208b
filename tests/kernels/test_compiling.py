"""The interpreter is only NumPy, and takes programs that Triton's compiler would refuse."""

import os
import subprocess
import sys

import pytest

from tests.serving import ROOT

L4_SHARED_BYTES = 99 * 1024


@pytest.mark.parametrize(("card", "dtype"), [("90", "bfloat16"), ("89", "float32")])
def test_every_kernel_compiles_for_an_h100_and_an_l4_and_fits(card, dtype):
    command = [sys.executable, "-m", "tests.kernels.compiling", card, dtype]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    kernels = [line.split() for line in printed.splitlines()]
    assert {name for name, *_ in kernels} == {
        "_attend",
        "_merge",
        "_write",
        "_attend_prefill",
        "_rms_norm",
        "_swiglu",
        "_group",
        "_grouped_gate_up",
        "_grouped_down",
        "_route",
        "_gate_up",
        "_down",
        "_sample",
        "_prepend_history",
        "_convolve",
        "_upsample",
        "_downsample",
        "_add_and_norm",
        "_attend_blocks",
        "_add_gated",
        "_modulated_norm",
        "_join_activated",
        "_norm_and_rotate",
    }
    for name, _, spilled, shared in kernels:
        assert int(shared) <= L4_SHARED_BYTES, name
        assert dtype == "float32" or int(spilled) == 0, name  # float32 is only for checking
