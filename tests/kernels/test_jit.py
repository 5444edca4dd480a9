"""Each private numba API that `kernels.jit` uses still exists and still has its effect."""

import importlib.util
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core.caching import FunctionCache

KERNEL_SOURCE = """
import numpy as np
from kmeans_dask.kernels.jit import jit_kernel

@jit_kernel
def get_first(values):
    return values[0]

@jit_kernel
def allocate_array(length):
    return np.zeros(length)[0]
"""


@pytest.fixture
def import_kernels(tmp_path, monkeypatch):
    """Return a function that imports a new copy of a kernel module, with one shared disk cache."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (path := tmp_path / "example_kernels.py").write_text(KERNEL_SOURCE)

    def import_module():
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return import_module


def test_overridden_private_attributes_exist():
    """Assigning to an attribute that numba has removed would silently do nothing."""
    assert isinstance(numba.njit(cache=True)(lambda: 0)._cache, FunctionCache)
    assert callable(numba.njit(lambda: 0)._compilation_chain_init_hook)


def test_cache_stores_one_file_per_signature_and_loads_it(import_kernels, tmp_path):
    for expected_hit_count in (0, 2):
        get_first = import_kernels().get_first
        assert [get_first(np.array([value])) for value in (3, 0.5)] == [3, 0.5]
        assert get_first.stats.cache_hits.total() == expected_hit_count
    assert [path.suffix for path in tmp_path.glob("cache/*/*")] == [".nbc", ".nbc"]


def test_truncated_cache_file_is_recompiled_and_replaced(import_kernels, tmp_path):
    import_kernels().get_first(np.ones(1))
    (path,) = tmp_path.glob("cache/*/*.nbc")
    path.write_bytes(path.read_bytes()[:100])
    for expected_hit_count in (0, 1):
        get_first = import_kernels().get_first
        assert get_first(np.ones(1)) == 1
        assert get_first.stats.cache_hits.total() == expected_hit_count


def test_kernels_are_compiled_without_reference_counting(import_kernels):
    """Without numba's runtime, a kernel that allocates an array fails to compile."""
    assert numba.njit(import_kernels().allocate_array.py_func)(1) == 0
    with pytest.raises(numba.TypingError):
        import_kernels().allocate_array(1)


def test_cache_hit_does_not_load_numba_extensions(import_kernels, tmp_path, monkeypatch):
    import_kernels().get_first(np.ones(1))
    (metadata := tmp_path / "example-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: example\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[numba_extensions]\ninit = extension:init\n")
    (tmp_path / "extension.py").write_text("def init(): print('extension loaded')")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    code = (
        "import example_kernels, numba, numpy;"
        "print(example_kernels.get_first(numpy.ones(1))); numba.njit(lambda: 0)()"
    )
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert stdout.splitlines() == ["1.0", "extension loaded"]
