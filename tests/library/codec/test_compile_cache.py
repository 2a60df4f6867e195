import os
import subprocess
import sys
import tempfile

import numba
import pytest

from pulsenet._codec import compile_cache
from pulsenet._codec.jit import INT, kernel


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Stand in for the installed package, the user's cache folder and the temporary folder."""
    for name in ("package", "user", "tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / "package/helper.py").write_text("one")
    monkeypatch.setattr(compile_cache, "_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(compile_cache, "_sources", compile_cache._sources.__wrapped__)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "package"


def double(number):
    return 2 * number


def comes_from_the_cache():
    built = kernel((INT,))(double)
    assert built(21) == 42
    return bool(built.stats.cache_hits)


def block(*folders):
    """Permissions do not stop root, but a file in a folder's place does."""
    for folder in folders:
        folder.touch()


def test_importing_the_codec_does_not_import_numba():
    code = "import sys, pulsenet._codec; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_kernel_is_compiled_again_only_after_an_edit_to_any_module(package):
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, True]
    (package / "helper.py").write_text("two")
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, True]


def test_a_damaged_kernel_is_compiled_again(package):
    comes_from_the_cache()
    (file,) = package.glob("__pycache__/*")
    file.write_bytes(file.read_bytes()[:-100])
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, True]


@pytest.mark.parametrize(("blocked", "used"), [(1, "user"), (2, "tmp")])
def test_the_cache_moves_to_the_first_folder_that_can_be_written(package, tmp_path, blocked, used):
    block(*[package / "__pycache__", tmp_path / "user/pulsenet"][:blocked])
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, True]
    assert list((tmp_path / used).glob("*/*.kernel"))


def test_kernels_work_with_no_cache_rather_than_one_that_others_can_write(package, tmp_path):
    block(package / "__pycache__", tmp_path / "user/pulsenet")
    comes_from_the_cache()
    (tmp_path / f"tmp/pulsenet-kernels-{os.getuid()}").chmod(0o777)
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, False]
