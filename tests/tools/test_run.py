import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from sysconfig import get_path

import pytest
import torch

from checkpoints import make_pair
from kernels_py import load_model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and permissions")

RUN = [sys.executable, "-m", "kernels_py", "run"]


@pytest.fixture
def run(tmp_path):
    def run(*command, **options):
        return subprocess.run([*RUN, *command], cwd=tmp_path, capture_output=True, text=True, **options)

    return run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def put_first(monkeypatch, folder):
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.mark.parametrize("separator", [[], ["--"]], ids=str)
def test_arguments_input_and_status_are_the_commands_own(run, separator):
    arguments = ["--", "-h", "--version", "a b", "$HOME; *", "", "--"]
    script = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    result = run(*separator, sys.executable, "-c", script, *arguments, input="typed")
    assert (result.returncode, result.stdout, result.stderr) == (7, f"{arguments} typed\n", "")


@pytest.mark.parametrize("number", ["SIGTERM", "SIGPIPE"])
def test_signals_reach_the_command(tmp_path, number):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*RUN, "cat"], cwd=tmp_path, **pipes) as process:
        process.stdin.write(b"started\n")
        assert process.stdout.readline() == b"started\n"
        process.send_signal(getattr(signal, number))
        assert process.wait(30) == -getattr(signal, number)


def test_a_command_that_cannot_start_is_named(run, tmp_path):
    write(tmp_path / "script.py", "")
    for command, status, message in [
        ("no-such-command", 127, "'no-such-command': command not found"),
        ("script.py", 127, "try: awq-kernels run python script.py"),
        ("./script.py", 126, "cannot be run: Permission denied"),
    ]:
        result = run(command)
        assert (result.returncode, result.stderr.count("\n")) == (status, 1)
        assert message in result.stderr


def test_it_needs_a_command(cli, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("run")
    assert capsys.readouterr().err.endswith("required: COMMAND\n")


@pytest.mark.skipif(not shutil.which("pytest", path=get_path("scripts")), reason="pytest lies elsewhere")
def test_the_environments_own_commands_are_found_without_activating_it(run, tmp_path):
    assert run("pytest", "--version", env=os.environ | {"PATH": str(tmp_path)}).returncode == 0


@pytest.mark.parametrize("again", [[], RUN], ids=["once", "nested"])
def test_the_users_sitecustomize_runs_once_and_nothing_is_imported(run, tmp_path, monkeypatch, again):
    put_first(monkeypatch, write(tmp_path / "own" / "sitecustomize.py", "print('own'); MARK = 5").parent)
    script = "import sys, sitecustomize; print(sitecustomize.MARK, *sys.modules)"
    result = run(*again, sys.executable, "-c", script)
    *greetings, last = result.stdout.splitlines()
    assert (len(greetings), last.split()[0], result.stderr) == (3 if again else 2, "5", "")
    assert not {"torch", "transformers", "kernels_py"} & set(last.split())


@pytest.fixture
def load_from_a_stand_in(tmp_path):
    """A script beside a transformers that the package cannot work with."""
    write(tmp_path / "transformers" / "__init__.py", "__version__ = '5.17.0'")
    source = "class PreTrainedModel: from_pretrained = classmethod(lambda cls: 'stock')"
    write(tmp_path / "transformers" / "modeling_utils.py", source)
    return "from transformers.modeling_utils import PreTrainedModel; print(PreTrainedModel.from_pretrained())"


def test_a_python_without_the_package_runs_and_says_so(run, tmp_path, load_from_a_stand_in):
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"])
    only_the_hook = 'PYTHONPATH="${PYTHONPATH%%:*}" exec "$@"'
    result = run("sh", "-c", only_the_hook, "sh", "bare/bin/python", "-c", load_from_a_stand_in)
    assert (result.returncode, result.stdout) == (0, "stock\n")
    assert result.stderr.endswith("runs unpatched, because autoawq-kernels is not installed for it\n")


@pytest.mark.parametrize("version", ["4.46.3", "5.16.0.dev0"])
def test_an_older_transformers_runs_and_says_so(run, tmp_path, load_from_a_stand_in, version):
    write(tmp_path / "transformers" / "__init__.py", f"__version__ = {version!r}")
    result = run(sys.executable, "-c", load_from_a_stand_in)
    assert (result.returncode, result.stdout) == (0, "stock\n")
    assert result.stderr.endswith("runs unpatched, because its transformers is older than 5.17\n")


def test_a_failure_to_patch_is_an_error(run, load_from_a_stand_in):
    result = run(sys.executable, "-c", load_from_a_stand_in)
    assert (result.returncode, result.stdout) == (1, "")
    assert "RuntimeError: awq-kernels run could not patch transformers: ImportError" in result.stderr


def test_a_spawned_child_loads_through_the_package(run, tmp_path):
    """The config comes first, before transformers has imported its models, and lies in a side file."""
    folder = make_pair(tmp_path, "gptq").packed
    config = json.loads((folder / "config.json").read_text())
    (folder / "quantize_config.json").write_text(json.dumps(config.pop("quantization_config")))
    (folder / "config.json").write_text(json.dumps(config))
    script = """
        import multiprocessing

        def work():
            import torch, transformers
            config = transformers.AutoConfig.from_pretrained("packed")
            model = transformers.AutoModelForCausalLM.from_pretrained("packed", config=config)
            torch.save(model(torch.tensor([[5, 6, 7]])).logits, "logits.pt")

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    result = run(sys.executable, write(tmp_path / "script.py", script))
    assert (tmp_path / "logits.pt").exists(), result.stderr
    expected = load_model(folder, device="cpu")(torch.tensor([[5, 6, 7]])).logits
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected)
