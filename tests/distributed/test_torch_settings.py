import pytest
import torch

from elastic_fsdp.distributed.torch_settings import apply_settings, changed_settings
from tests.support.ranks import run_ranks

PROGRAMS = {
    "torch.set_default_dtype(torch.float64)": "torch.ones(1).dtype == torch.float64",
    "torch.set_float32_matmul_precision('medium')": "torch.get_float32_matmul_precision() == 'medium'",
    "torch.backends.cuda.matmul.allow_tf32 = True": "torch.backends.cuda.matmul.allow_tf32",
    "torch.backends.cudnn.allow_tf32 = False": "not torch.backends.cudnn.allow_tf32",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'": "torch.backends.cuda.matmul.fp32_precision == 'tf32'",
    "torch.backends.fp32_precision = 'ieee'": "torch.backends.fp32_precision == 'ieee'",
    "torch.use_deterministic_algorithms(True, warn_only=True)": "torch.is_deterministic_algorithms_warn_only_enabled()",
    "torch.backends.cuda.enable_flash_sdp(False)": "not torch.backends.cuda.flash_sdp_enabled()",
}


def after(program):
    assert changed_settings() == {}
    exec(program, {"torch": torch})
    return changed_settings()


def holds(settings, condition):
    apply_settings(settings)
    return eval(condition, {"torch": torch}) and changed_settings() == settings


@pytest.mark.parametrize("program", PROGRAMS)
def test_another_process_takes_over_a_setting(program):
    [settings] = run_ranks(1, after, program)
    assert run_ranks(1, holds, settings, PROGRAMS[program]) == [True]
