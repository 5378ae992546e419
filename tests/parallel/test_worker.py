import os

import pytest

from tests.helpers.batches import children, wait_until
from voxtool.backends.device import Device
from voxtool.jobs.stats import StatsJob
from voxtool.networks.config import load_config
from voxtool.parallel import Processes


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux")
def test_workers_give_way_to_their_parent():
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("needs the usual scheduling policy")
    others = set(children(os.getpid()))
    with Processes(Device(None), cores=2) as processes:
        processes.start(StatsJob(load_config("second-kitti")), 2)
        (leader,) = set(children(os.getpid())) - others
        wait_until(lambda: [*map(os.sched_getscheduler, children(leader))] == [os.SCHED_BATCH] * 2)
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
