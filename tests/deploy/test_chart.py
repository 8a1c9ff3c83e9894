import itertools
import re
from pathlib import Path

import yaml

from seamline.schema.options import Options
from seamline.store.needs import Needs

VALUES = Path(__file__).parents[2] / "deploy" / "chart" / "values.yaml"
BACKENDS = ("tensorrt", "tensorrt-rtx", "static-shape", "op-list")


def test_each_job_grows_the_one_pool_that_can_run_it():
    pools = yaml.safe_load(VALUES.read_text())["workers"]
    choices = [each for count in (1, 2, 3) for each in itertools.permutations(BACKENDS, count)]
    for backends, targets in itertools.product(choices, [(), ("sm86", "sm89")]):
        label = Needs.of(Options(backend=backends, targets=targets)).label
        # Prometheus anchors a pattern at both ends.
        growing = [name for name, pool in pools.items() if re.fullmatch(pool["capabilities"], label)]
        assert growing == ["gpu" if "tensorrt" in backends else "cpu"], label
