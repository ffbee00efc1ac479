import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.release, pytest.mark.timeout(900)]
ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    """Install with uv where that is present, which is far quicker. `git_url` covers pip."""
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", cwd=ROOT)
    [built] = folder.glob("dist/*.whl")
    run("env", f"PYTHON={sys.executable}", ROOT / "scripts/install", "venv", built, cwd=folder)


def git_url(folder):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    pip = folder / "venv/bin/python", "-m", "pip"
    run(*pip, "install", "-q", "--no-compile", f"git+{ROOT.as_uri()}", cwd=folder)


@pytest.mark.parametrize("install", [wheel, git_url])
def test_it_installs_outside_the_checkout_and_runs_the_first_examples(install, tmp_path):
    python = tmp_path / "venv/bin/python"
    install(tmp_path)

    shutil.copy(ROOT / "examples/refine.py", tmp_path)
    assert "result: We agree." in run(python, "refine.py", "We really agree.", cwd=tmp_path)

    samples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    [keyless] = [sample for sample in samples if "\nflow = " in sample]
    (tmp_path / "app.py").write_text(keyless)
    assert re.search(r"# prints: (.*)", keyless)[1] in run(python, "app.py", cwd=tmp_path)

    command = python.with_name("loopwright")
    run(command, "run", "app.py:flow", "a b", "--store", "runs.db", "--run-id", "a", cwd=tmp_path)
    run(command, "show", "a", "--store", "runs.db", "--html", "report.html", cwd=tmp_path)
    assert "<html" in (tmp_path / "report.html").read_text()
    [installed] = tmp_path.glob("venv/lib/*/site-packages/loopwright")
    assert (installed / "py.typed").exists()
    source = ROOT / "src/loopwright"
    templates = [path.relative_to(source) for path in source.glob("**/templates/*.*")]
    assert templates and [path for path in templates if not (installed / path).exists()] == []
