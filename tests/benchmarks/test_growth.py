import sys

import pytest
import torch

from benchmarks.growth import memory, restart_peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_peak_is_seen_even_after_a_higher_one():
    torch.ones(400_000_000, dtype=torch.uint8)
    before = restart_peak()
    torch.ones(200_000_000, dtype=torch.uint8)
    assert 100 < memory("VmHWM") - before < 300
