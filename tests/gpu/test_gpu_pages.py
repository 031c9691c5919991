"""The report's pictures and heat maps, and the audit, on a GPU."""

import shutil
from pathlib import Path

import pytest
from support import command, csv_rows, data_command, evaluate, tiny_flags

pytestmark = pytest.mark.gpu

ON_GPU = ["--device", "cuda", "--loader", "torch", "--dali-cpu"]


@pytest.fixture
def _run_and_photos(data):
    """One red photo is among the green ones."""
    assert command(*tiny_flags(data, "run", "--lr", 0.02, "--device", "cpu")) == 0
    shutil.copytree(data / "train", "photos")
    Path("photos/red/0.jpg").rename("photos/green/red.jpg")


@pytest.mark.usefixtures("_run_and_photos")
def test_the_report_has_heat_maps_and_the_audit_finds_the_wrong_label():
    for precision in ("bf16", "fp16"):
        assert evaluate("run", "photos", *ON_GPU, "--precision", precision) == 0
        page = Path("report.html").read_text()
        assert "<code>green/red.jpg</code>" in page and 'alt="Heat map' in page
    assert data_command("audit", "photos", "-a", "run", *ON_GPU) == 0
    assert csv_rows("audit/audit.csv")[0]["path"] == "green/red.jpg"
