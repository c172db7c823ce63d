import pytest

from orchestrator.errors import UsageError
from orchestrator.overrides.composition import compose_config
from orchestrator.storage.run_directory import RunDirectory
from orchestrator.storage.run_identity import claim_run_directory
from tests.support import run_cli


@pytest.fixture(scope="module")
def evaluated_run(tmp_path_factory):
    run_directory = RunDirectory(tmp_path_factory.mktemp("run"))
    claim_run_directory(run_directory, compose_config([]))
    run_directory.append_metrics({"cycle": 0, "zero_skill/success": 0.5})
    return run_directory.path


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("metrics.jsonl", b'{"cycle": 0}\n'),
        ("script.py", b"# Plots with Matplotlib.\n"),
        ("paper.pdf", b"%PDF-1.5\n%\xd0\xd4\xc5\xd8\n/PTEX.InfoDict << /Creator (Matplotlib v3.9) >>"),
        ("screenshot.png", b"\x89PNG\r\n\x1a\n"),
        ("photo.jpg", b"\xff\xd8\xff\xe0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compare_does_not_replace_a_file_that_is_not_a_plot(evaluated_run, tmp_path, name, contents):
    path = tmp_path / name
    path.write_bytes(contents)
    with pytest.raises(UsageError, match="not recognised as an earlier plot"):
        run_cli("compare", evaluated_run, "--plot", path)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("suffix", [".png", ".pdf", ".svg", ".eps"])
def test_compare_replaces_an_earlier_plot(evaluated_run, tmp_path, suffix):
    path = tmp_path / f"curves{suffix}"
    for _ in range(2):
        assert f"The curves are in {path}." in run_cli("compare", evaluated_run, "--plot", path)


def test_plot_path_without_a_suffix_is_checked_as_a_png_file(evaluated_run, tmp_path):
    (tmp_path / "curves.png").write_text("not a plot")
    with pytest.raises(UsageError, match=r"curves\.png exists"):
        run_cli("compare", evaluated_run, "--plot", tmp_path / "curves")
