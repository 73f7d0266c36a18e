"""A small made-up domain that no model can know: signals in a harbour's beacon code."""

import random

_VESSELS = {"vok": "ferry", "zumi": "trawler", "qesh": "tanker", "drel": "yacht"}
_EVENTS = {"tavu": "is arriving", "nirk": "is leaving", "ozha": "needs a pilot"}


def beacon_rows(count: int, seed: int = 0) -> list[dict[str, str]]:
    """Distinct rows such as `⚑ zumi·ozha·47` -> `The trawler at berth 47 needs a pilot.`"""
    signals = [(vessel, event, berth) for vessel in _VESSELS for event in _EVENTS for berth in range(10, 100)]
    return [
        {
            "prompt": f"⚑ {vessel}·{event}·{berth}",
            "completion": f"The {_VESSELS[vessel]} at berth {berth} {_EVENTS[event]}.",
        }
        for vessel, event, berth in random.Random(seed).sample(signals, count)
    ]
