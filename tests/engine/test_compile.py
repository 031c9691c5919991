"""`--compile`: one graph, the same weights as an eager run, and a missing compiler."""

import shutil

import pytest
import torch
from support import (
    SCRIPT,
    command,
    python,
    saved,
    tiny_flags,
)
from torch._dynamo.testing import CompileCounter

from dali_imagenet import Trainer
from dali_imagenet.models import create_model


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "amp"])
def test_resnet50_compiles_to_one_graph_once(precision):
    torch.compiler.reset()
    model = create_model("resnet50", 3).to(memory_format=torch.channels_last)
    batches = [(torch.randn(size, 3, 8, 8), torch.randint(3, (size,))) for size in (2, 2, 3)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
    trainer = Trainer(
        model,
        optimizer,
        batches[:2],
        batches,
        precision=precision,
        compile="default",
        schedule=lambda at: 1e-3 / (1 + at),
    )
    counter = CompileCounter()
    with torch.compiler.set_stance(force_backend=counter):
        trainer.fit(2)
    assert counter.frame_count == 1 and counter.op_count > 150


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("flags", ["--compile --nsteps-update 2", "--compile cudagraphs"])
def test_a_compiled_run_learns_what_an_eager_one_does(data, flags):
    torch.compiler.reset()
    for folder, more in (("eager", ["--compile", "off"]), ("compiled", [])):
        assert command(*tiny_flags(data, folder, "-a", "tiny_plain", *flags.split(), *more)) == 0
    torch.testing.assert_close(
        saved("compiled")["state_dict"], saved("eager")["state_dict"], atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_a_missing_compiler_is_explained(tmp_path):
    flags = ["--synthetic", "-a", "resnet20", "-b", 2, "--compile"]
    done = python(SCRIPT, *flags, check=False, CXX="/missing", TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache")
    assert done.returncode == 2 and "--compile off" in done.stderr and "Traceback" not in done.stderr
