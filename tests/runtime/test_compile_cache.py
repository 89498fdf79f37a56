import warnings

import jax
import numpy as np
import pytest

from retrodict.runtime.compilation import compile_cached


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_entry_is_replaced_once(tmp_path, monkeypatch, share):
    monkeypatch.setenv("RETRODICT_CACHE", str(tmp_path))

    def times(factor):
        jax.clear_caches()
        return compile_cached(jax.jit(lambda x: factor * x).lower(np.float32(1)))(np.float32(1))

    def written():
        return {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    times(2)
    (entry,) = tmp_path.iterdir()
    times(3)
    cut = entry.read_bytes()[: int(share * entry.stat().st_size)]
    entry.write_bytes(cut)
    others = {path: time for path, time in written().items() if path != entry}
    with warnings.catch_warnings(action="error"):
        assert times(2) == 2
        mended = written()
        assert times(2) == 2
    assert entry.stat().st_size > len(cut)
    assert written() == mended and mended.items() > others.items()
