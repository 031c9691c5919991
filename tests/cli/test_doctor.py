"""`doctor`: its report, and the flags that it suggests."""

import re
import shlex

import pytest
from support import command

from dali_imagenet import doctor
from dali_imagenet.cli.main import main
from dali_imagenet.diagnostics import isolation
from dali_imagenet.diagnostics.isolation import CheckFailedError


@pytest.fixture(autouse=True)
def _no_cached_checks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.slow
def test_the_doctor_ends_with_flags_that_train(data, capsys):
    assert main(["doctor", "-d", str(data), "-a", "resnet20"]) == 0
    report = capsys.readouterr().out
    for detail in (
        r"DALI +2\.",
        "--loader dali +ok",
        "--loader torch +ok",
        "all-reduce, 2 .* s",
        r"resnet20 +\d",
    ):
        assert re.search(detail, report), report
    flags = shlex.split(report.splitlines()[-1].removeprefix("Flags to use:"))
    assert command("-d", data, "--test", *flags) == 0


def test_a_loader_that_fails_is_reported_and_not_suggested(monkeypatch, capsys):
    def crashing_in_dali(check, *arguments, ranks=1):
        if "dali" in arguments:
            raise CheckFailedError("crashed with SIGSEGV")
        return 1.0

    for module in (isolation, doctor):
        monkeypatch.setattr(module, "run_isolated", crashing_in_dali)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert re.search("--loader dali +FAILED: crashed", report) and "--loader torch" in report.splitlines()[-1]
    assert "The loader will hold the model back" in report
