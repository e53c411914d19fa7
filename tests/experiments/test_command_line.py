import importlib

import pytest

from experiments import __main__ as command_line
from experiments.harness.options import parse
from tests.support import import_with_nnx


def test_no_arguments_list_every_experiment(capsys):
    command_line.main([])
    listing = capsys.readouterr().out
    assert all(name in listing for name in command_line.EXPERIMENTS)


@pytest.mark.parametrize("name", sorted(set(command_line.EXPERIMENTS) - {"benchmark"}))
def test_each_experiment_explains_its_options(name, capsys):
    if name == "data-mixture":
        import_with_nnx("experiments.data_mixture")
    with pytest.raises(SystemExit, match="0"):
        command_line.main([name, "--help"])
    assert "--seeds" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "flag", "expected"), [("data_cleaning", "--corruptions", (0.0,)), ("recommendation", "--first-seed", 0)]
)
def test_zero_is_taken_where_it_has_a_meaning(module, flag, expected, capsys):
    settings_type = importlib.import_module(f"experiments.{module}").Settings
    assert getattr(parse(module, settings_type, [flag, "0"], None)[0], flag[2:].replace("-", "_")) == expected
    with pytest.raises(SystemExit, match="2"):
        parse(module, settings_type, [flag, "-1"], None)
    assert "zero or a positive" in capsys.readouterr().err


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(SystemExit, match="did you mean sine-maml"):
        command_line.main(["sine_maml"])


def test_missing_data_is_reported_in_one_line(tmp_path):
    options = ["--quick", "--workers", "1", "--data-dir", str(tmp_path), "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match=r"^error: .*ubyte") as exit:
        command_line.main(["deep-representation", *options])
    assert "\n" not in str(exit.value)


def test_a_missing_extra_is_named(monkeypatch):
    def missing(module):
        raise ModuleNotFoundError(name="matplotlib")

    monkeypatch.setattr(importlib, "import_module", missing)
    with pytest.raises(SystemExit, match=r"needs matplotlib.*\[experiments\]"):
        command_line.main(["rates"])
