import pytest

from orchestrator.overrides.composition import compose_config
from tests.support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_preset_matches_the_config_schema(path):
    overrides = [f"{path.parent.name}={path.stem}", "model.name=any", "tasks.family=any", "++tasks.options.make=any"]
    assert compose_config(overrides).model.name == "any"


@pytest.mark.parametrize("key", ["model", "model.name"])
def test_hub_id_implies_the_pretrained_preset(key):
    assert compose_config([f"{key}=Org/Name"]) == compose_config(["model=pretrained", "model.name=Org/Name"])
