"""The quick parts of an install by pip. scripts/try-install.sh does whole ones."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "examples" / "gpt2" / "demo.py"
EXTRAS = ["huggingface_hub", "PIL", "safetensors", "tokenizers", "tqdm"]


def test_a_build_names_all_its_missing_packages_at_once(tmp_path):
    nowhere = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DSKBUILD=2", "-G", "Ninja"]
    nowhere += [f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}"]
    nowhere += [f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("INCLUDE", "PROGRAM")]
    result = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, *nowhere],
        env=os.environ | {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    [line] = re.findall(r"sudo apt-get install (.*)", result.stderr)
    named = set(line.split())
    assert {"g++", "libdnnl-dev", "libgrpc++-dev", "protobuf-compiler", "python3-dev"} <= named
    # What `make setup` installs is known to be enough. Only tests and plug-ins need the rest.
    listed = re.search(r"build\)\s+wanted=\((.*?)\)", packages_script(), re.S)[1].split()
    assert named <= set(listed)
    left_out = {each for each in set(listed) - named if each.startswith("lib")}
    assert left_out == {"libgmock-dev", "libgtest-dev", "libopenmpi-dev"}


def packages_script():
    return (ROOT / "scripts" / "system-packages.sh").read_text()


def test_the_entry_point_gives_the_ranks_its_own_python(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import sys; print(sys.executable)")
    entry = "import _plait_command; _plait_command.main()"
    result = subprocess.run(
        [sys.executable, "-c", entry, "launch", "-n", "2", script],
        env=os.environ | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines() == [sys.executable] * 2, result.stderr


def test_the_demo_needs_only_numpy(launch):
    job = launch(
        f"""
        import runpy, sys
        sys.modules.update(dict.fromkeys({EXTRAS}))
        sys.path.insert(0, {str(DEMO.parent)!r})
        runpy.run_path({str(DEMO)!r}, run_name="__main__")
        """,
        2,
        *("--steps", 2, "--sample-length", 4),
    )
    assert job.stdout.count("step 2 loss") == 1
    assert "sample:" in job.stdout
