import ml_dtypes
import numpy as np
import pytest

import unflow
from unflow import dtypes


def test_a_type_that_an_older_ml_dtypes_lacks_is_refused_with_the_version_to_install(monkeypatch):
    monkeypatch.delattr(ml_dtypes, "float8_e3m4", raising=False)
    monkeypatch.delitem(np.sctypeDict, "float8_e3m4", raising=False)
    with pytest.raises(unflow.UnsupportedError, match=r"float8_e3m4 needs ml-dtypes 0\.5"):
        dtypes.from_numpy_name("float8_e3m4")
