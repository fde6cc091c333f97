"""Runs `model.pt2` on the arguments in `calls.pt`, in many ways, and saves what the preloaded mock driver saw."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from mock_cuda import Mock


def load(runners=1):
    return torch._C._aoti.AOTIModelPackageLoader("model.pt2", "model", False, runners, -1)


def run(model, args):
    """The modules that it loaded, and its launches."""
    results = model.run(list(args))
    return driver.take([*args, *results])


def refuse(model, args):
    try:
        model.run(list(args))
    except RuntimeError:
        return True
    return False


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


if __name__ == "__main__":
    driver, (*calls, too_long), model = Mock(), torch.load("calls.pt"), load()
    driver.set("keeps_memory", True)
    seen = {"calls": [run(model, args) for args in calls]}
    seen["misaligned"] = run(model, [misaligned(calls[0][0]), *calls[0][1:]])
    seen["too long"] = refuse(model, too_long)
    driver.take()
    driver.set("context_id", 2)
    seen["another context"] = run(model, calls[0])
    shared = load(runners=4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shared.run, [list(calls[0])] * 8))
    seen["threads"] = driver.take()
    driver.set("context_id", 3)
    driver.set("architecture", 80)
    seen["another GPU"] = refuse(model, calls[0])
    seen["imported"] = [name for name in ("fuseattn", "triton") if name in sys.modules]
    torch.save(seen, "seen.pt")
