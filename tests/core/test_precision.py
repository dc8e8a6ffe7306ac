import subprocess
import sys

from tests.support import environment

# In a process of its own, since these flags are global and some cannot be read back.
SCRIPT = """
import torch
from bench.core.precision import tf32

def seen():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)]

for line in {lines!r}:
    exec(line)
    before = seen()
    with tf32(False):
        assert seen() == ["ieee"] * 3 and not torch.backends.cudnn.allow_tf32, line
        with tf32(True):
            assert seen() == ["tf32"] * 3 and torch.backends.cuda.matmul.allow_tf32, line
        assert seen() == ["ieee"] * 3, line
    assert seen() == before, line
"""


def test_tf32_is_switched_and_restored_whichever_flags_a_model_file_has_set():
    lines = [
        "pass",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cudnn.allow_tf32 = True",
    ]
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(lines=lines)], env=environment(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
