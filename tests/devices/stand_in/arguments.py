"""An operator's arguments and results nest only in lists and tuples. Pytrees would double its cost."""


def leaves(items):
    if not isinstance(items, (list, tuple)):
        return [items]
    found = []
    for each in items:
        found += leaves(each) if isinstance(each, (list, tuple)) else (each,)
    return found


def mapped(function, items):
    if isinstance(items, (list, tuple)):
        return type(items)([mapped(function, each) for each in items])
    return function(items)


def mapped_arguments(function, args, kwargs):
    return mapped(function, args), {name: mapped(function, each) for name, each in kwargs.items()}
