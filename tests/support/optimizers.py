"""Training states with a real optimizer's, in the forms that keepWeights must take apart."""

import time

import torch


def trained(seed, width=16, optimizer=torch.optim.AdamW):
    """With a tied weight and buffers."""
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, width)]
    layers[2].weight = layers[0].weight
    model = torch.nn.Sequential(*layers)
    optimizer = optimizer(model.parameters())
    model(torch.randn(4, width)).square().mean().backward()
    optimizer.step()
    return model, optimizer


def state_of(step, **options):
    model, optimizer = trained(step, **options)
    return {"optimizer": optimizer.state_dict(), "model": model.state_dict(), "step": step}


def mixed_precision(step, count=4096):
    master = torch.randn(count, generator=torch.Generator().manual_seed(step)) * 0.02
    return {"model.w": master.bfloat16(), "master.w": master, "exp_avg.w": master.sin(), "exp_avg_sq.w": master**2}


def save_steps(run, *steps):
    for step in steps:
        time.sleep(0.01)  # Each is later than the one before, as it would be with training in between.
        torch.save(state_of(step), run.source / f"step-{step}.pt")


def tier(name, keep, weights=None):
    return {"path": name, "keep": keep} | ({"keepWeights": weights} if weights else {})


def held(run, name):
    """The steps that a tier has whole, and those that it has the weights of."""
    archives = run.cli("list", run.root / name)
    return [[archive["step"] for archive in archives if archive["resumable"] == whole] for whole in (True, False)]


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected) and type(found) is type(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found, expected)
    else:
        assert found == expected
