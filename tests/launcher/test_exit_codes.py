import re

import pytest
import torch

from orchestrator.launcher.exit_codes import exit_on_error


def test_out_of_memory_error_names_the_settings_to_lower(capsys):
    with pytest.raises(SystemExit, match="1"), exit_on_error():
        torch.empty(1 << 50)
    assert re.fullmatch(r"error: out of memory; lower update.micro_batch_tokens.*\n", capsys.readouterr().err)
