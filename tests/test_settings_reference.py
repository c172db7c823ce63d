from dataclasses import asdict

from docs.generate_settings import OUTPUT_PATH, render_reference
from orchestrator.config import Config


def list_keys(settings, prefix=""):
    for name, value in settings.items():
        is_worker = isinstance(value, dict) and "key_variable" in value
        if isinstance(value, dict) and value and not is_worker:
            yield from list_keys(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def test_committed_reference_matches_config_classes():
    assert OUTPUT_PATH.read_text(encoding="utf-8") == render_reference(), "run `make docs`"


def test_reference_has_a_row_for_every_setting():
    reference = render_reference()
    assert [key for key in list_keys(asdict(Config())) if f"| `{key}` |" not in reference] == []
