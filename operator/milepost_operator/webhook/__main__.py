"""Runs the webhook: `python -m milepost_operator.webhook CERTIFICATE_DIRECTORY`."""

import asyncio
import logging
import os
import signal
import sys
from functools import partial
from pathlib import Path

from milepost_operator.api import Kube
from milepost_operator.policy import ChartSettings
from milepost_operator.webhook.admission import review
from milepost_operator.webhook.server import serving

_PORT = 8443
# After SIGTERM, requests go on arriving until every node knows that this pod has left the Service.
_SHUTDOWN_DELAY_SECONDS = 5


async def main(certificates: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s: %(message)s")
    answer, terminated = partial(review, Kube(timeout=5), ChartSettings.from_environment()), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    async with serving(os.environ["POD_IP"], _PORT, Path(certificates), answer):
        await terminated.wait()
        await asyncio.sleep(_SHUTDOWN_DELAY_SECONDS)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
