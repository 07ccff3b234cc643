"""A month's cost of one way of checkpointing, and the interval that makes it least."""

import math
from dataclasses import dataclass

from milepost.cost.scenario import MONTH, Scenario
from milepost.cost.strategies import Strategy


@dataclass(frozen=True)
class Bill:
    idle: float
    storage: float
    lost_work: float
    worker: float

    @property
    def total(self) -> float:
        return self.idle + self.storage + self.lost_work + self.worker


def monthly_bill(job: Scenario, way: Strategy, interval: float) -> Bill:
    gpu_month = job.gpu_price * MONTH / 3600
    idle = min(way.stall / interval, 1)
    return Bill(
        idle=idle * job.gpus * gpu_month,
        storage=storage_cost(way.stored_bytes, job.storage_price),
        lost_work=(1 - idle) * (1 - _surviving(job.failure_rate, way, interval)) * job.gpus * gpu_month,
        worker=min(way.worker / interval, 1) * gpu_month,
    )


def storage_cost(size: float, price: float) -> float:
    return size / 1e9 * price


def _surviving(rate: float, way: Strategy, interval: float) -> float:
    """The share of training time whose work outlives the next failure.

    A life's n-th save is durable at restart + n * interval - stall + durable_after, and the chances of living that
    long are a geometric series. Unlike the usual "half an interval for each failure", this holds at any rate.
    """
    if not (failures := rate * interval):
        return 1
    first_durable = way.restart + interval - way.stall + way.durable_after
    return math.exp(-rate * first_durable) * failures / -math.expm1(-failures)


def best_interval(job: Scenario, way: Strategy) -> int | None:
    """Daly's refinement of Young's, from one save's start to the next. Without failures, longer is always cheaper."""
    if not job.failure_rate:
        return None
    # A worker's time costs what a stall of all the GPUs would, if it were shared among them.
    price, life = way.stall + way.worker / job.gpus, 1 / job.failure_rate
    root = math.sqrt(price / (2 * life))
    daly = math.sqrt(2 * price * life) * (1 + root / 3 + root**2 / 9) if root < 1 else life + price
    return math.ceil(max(daly, way.busy))
