"""Which version of a routine runs, and what that loads."""

import pickle
import subprocess
import sys

import numpy as np

from tapes.kernels.routine import Routine
from tests.tapes.kernels.test_kernels import ROUTINES


def test_only_large_float32_arrays_take_the_cpu_version():
    routine = Routine(lambda x: "plain")
    routine.register_cpu(lambda x: "cpu")
    arrays = np.zeros(10**5, np.float32), np.zeros(10**5), np.zeros(9, np.float32)
    assert [routine(array) for array in arrays] == ["cpu", "plain", "plain"]


def test_a_routine_is_pickled_by_name():
    assert all(pickle.loads(pickle.dumps(routine)) is routine for routine in ROUTINES)


def test_versions_are_registered_without_numba_or_cupy():
    code = (
        "import sys, numpy, tapes.nn; from tapes.kernels.exponentials import softmax;"
        "softmax(numpy.ones((3, 4), 'f'));"
        "assert len({softmax.plain, softmax.cpu, softmax.cuda}) == 3;"
        "assert not {'numba', 'cupy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
