"""A recommender with a part of every kind, for the tests of its file."""

import numpy as np

import bevel


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def save_model(path, **changes):
    parts = {
        "tables": {"users": normal(10, 8), "items": normal(20, 8)},
        "features": {"user": "users", "item": "items"},
        "bottom": [(normal(8, 4), normal(8))],
        "top": [(normal(5, 11), None), (normal(1, 5), None)],
        "id_maps": {"items": 100 + np.arange(20)},
    }
    bevel.model.save(path, **parts | changes)


def request():
    bags = {"user": [[1], [2]], "item": [[101], [119]]}
    return normal(2, 4), bevel.jagged.KeyedJagged.from_lists(bags)


def scores(path):
    return bevel.Model(path).score(*request()).tolist()
