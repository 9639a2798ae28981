import numpy as np
import pytest
from oracle import check, tf


@pytest.mark.parametrize("name", ["SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad"])
def test_no_gradient_gives_zero_whatever_the_slope(name):
    y, dy = np.meshgrid(np.float32([0, np.inf, np.nan, 2]), np.float32([0, 1.5]))
    check(lambda y, dy: getattr(tf.raw_ops, name)(y=y, dy=dy), y, dy)
