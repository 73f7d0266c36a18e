import subprocess
import sys
from pathlib import Path


def test_the_gpu_path_on_a_simulated_device():
    """In a process of its own, since a device cannot be unregistered."""
    tests = Path(__file__).with_name("on_second_device.py")
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", tests], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:]
