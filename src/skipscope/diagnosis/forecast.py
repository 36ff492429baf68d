def is_clear(losses, constants, room):
    return (sum(constants[-6:]) - sum(losses[-6:])) / 6 / room > 0.3


def features(start, end, losses, constants, room):
    return {"p": (sum(constants[-6:]) - sum(losses[-6:])) / 6 / room} if room else {}


def score(f):
    return (0.02 - f["p"]) * 150


def is_too_early(*a):
    return False


def verdict(s):
    return None if s is None else "healthy" if s <= 0 else "at_risk" if s < 2 else "failing"
