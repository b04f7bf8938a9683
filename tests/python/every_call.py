"""A small valid call of each family's functions, on handles that are made once."""

from functools import partial

import numpy as np

import bevel
from bevel import deform, embedding, jagged, memory
from bevel import quantized as q


def every_call(folder, convert=np.asarray):
    """A list of ``partial``. Each gives the same every time. ``convert`` makes its arrays."""
    random = np.random.default_rng(0)

    def floats(*shape):
        return convert(random.random(shape, np.float32) + 0.25)

    def integers(*values):
        return convert(np.array(values))

    def codes(*shape):
        return q.quantize(floats(*shape), 0.02, 0, "int8")

    families = _quantized, _deform, _jagged, _embedding, _random, _memory
    return [call for family in families for call in family(floats, integers, codes, folder)]


def _quantized(floats, integers, codes, folder):
    x, image, channels = floats(2, 4, 6, 6), codes(2, 4, 6, 6), floats(4)
    linear, conv = q.Linear(codes(300, 6), floats(300)), q.Conv2d(codes(4, 4, 3, 3), channels)
    return [
        partial(q.QTensor, image.values, channels, integers(0, 1, 2, 3), 1),
        partial(q.quantize, x, channels, integers(0, 1, 2, 3), "uint8", 1),
        partial(image.dequantize, "float32", out=None),
        partial(q.choose_parameters, x, "int8", 1),
        partial(lambda w, b: q.Linear(w, b).unpack(), codes(4, 6), channels),
        partial(linear, floats(200, 6)),
        partial(linear, image, 0.1, 0),
        partial(lambda w, b, s: q.Conv2d(w, b, s).unpack(), codes(4, 4, 3, 3), channels, (1, 2)),
        partial(conv, x),
        partial(conv, image, 0.1, 0),
        partial(q.matmul, image, codes(6, 3), 0.1, 0),
        partial(q.add, image, image, 0.1, 0),
        partial(q.mul, image, 2.0, 0.1, 0),
        partial(lambda a, b, dim: q.cat([a, b], dim), image, image, 1),
        partial(q.gelu, image, 0.1, 0),
        partial(q.prelu, image, channels, 0.1, 0),
        partial(q.max_pool2d, image, (2, 2), 1),
        partial(q.adaptive_avg_pool2d, image, (2, 3)),
        partial(q.interpolate, image, (7, 9), mode="bilinear"),
        partial(q.batch_norm, image, channels, channels, 0.1, 0, channels, channels),
        partial(q.group_norm, image, 2, 0.1, 0, channels),
        partial(q.layer_norm, image, (6,), 0.1, 0, floats(6)),
        partial(q.softmax, image, 1, 0.01, 0),
        partial(q.mean, image, (2, 3)),
        partial(q.std, image, 1),
        partial(q.topk, image, 2),
        partial(lambda x, scale: q.quantize_packed(x, scale, 0).dequantize(), x, 0.1),
        partial(q.fake_quantize, x, 0.1, 0, return_mask=True),
        partial(q.fake_quantize_backward, x, x, channels, channels, axis=1, learnable=True),
    ]


def _deform(floats, integers, codes, folder):
    x, weight, bias = floats(1, 4, 5, 5), floats(2, 4, 3, 3), floats(2)
    offset, mask = floats(1, 18, 3, 3), floats(1, 9, 3, 3)
    attention = floats(1, 6, 2, 4), integers([2, 3]), floats(1, 3, 2, 1, 2, 2)
    return [
        partial(deform.conv2d, x, offset, weight, bias, (1, 1), mask=mask, out=None),
        partial(deform.Conv2d(weight, bias), x, offset, mask),
        partial(lambda w, b: deform.Conv2d(w, b)(x, offset), weight, bias),
        partial(deform.multi_scale_attention, *attention, floats(1, 3, 2, 1, 2)),
        partial(deform.dcn_v3, floats(1, 3, 3, 4), floats(1, 1, 1, 18), floats(1, 1, 1, 9)),
    ]


def _jagged(floats, integers, codes, folder):
    values, ids = floats(6, 2), integers(0, 5, 2, 7, 1, 3)
    lengths, offsets = integers(1, 0, 3, 2), integers(0, 1, 1, 4, 6)
    batch = jagged.KeyedJagged(["a", "b"], ids, lengths)
    regroup = jagged.Regroup([{"a": 1, "b": 1}], [["b", "a"]])
    return [
        partial(jagged.segment_sum, values, offsets, 1, out=None),
        partial(jagged.segment_softmax, values, offsets),
        partial(jagged.lengths_to_offsets, lengths, "int32"),
        partial(jagged.offsets_to_lengths, offsets),
        partial(jagged.segment_positions, offsets),
        partial(jagged.to_padded_dense, values, offsets, 2, 0.5),
        partial(jagged.from_padded_dense, floats(4, 2), offsets),
        partial(jagged.add_dense, values, offsets, floats(4, 2, 2)),
        partial(jagged.jagged_bmm, values, offsets, floats(6, 3)),
        partial(jagged.attention, values, floats(6, 2), floats(6, 3), offsets),
        partial(jagged.index_select, values, lengths, integers(2, 0), floats(6)),
        partial(jagged.block_bucketize, ids, lengths.reshape(2, 2), integers(4, 4), 2, floats(6)),
        partial(jagged.check_bounds, ids, offsets, integers(8, 8)),
        partial(lambda matrix: regroup([matrix]), values),
        partial(jagged.KeyedJagged, ["a", "b"], ids, lengths, floats(6)),
        partial(batch.permute, [1, 0]),
        partial(batch.select, integers(1)),
    ]


def _embedding(floats, integers, codes, folder):
    rows, ids = floats(8, 4), integers(0, 5, 2, 7, 1, 3)
    table, features = embedding.Table(rows, "int4"), {"a": "t", "b": "t"}
    batch = jagged.KeyedJagged(["a", "b"], ids, integers(1, 0, 3, 2), floats(6))
    collection = embedding.Collection({"t": table}, features)
    layers = [(floats(4, 3), floats(4))], [(floats(1, 7), floats(1))]
    bevel.model.save(folder / "model", {"t": table}, features, *layers, weighted=True)

    def train(rows, batch, gradient):
        trained = embedding.Table(rows)
        embedding.Collection({"t": trained}, features).step(batch, gradient, embedding.Adagrad(1))
        return trained.rows

    return [
        partial(embedding.bag, table, ids, integers(0, 2), "sum", floats(6), out=None),
        partial(embedding.lookup, rows, ids, remap=integers(*range(8))),
        partial(embedding.search, table, rows, 3, "cosine", integers(1, 4)),
        partial(table.dequantize, "float32"),
        partial(table.to_packed, "fbgemm"),
        partial(collection, batch, out=None),
        partial(collection.gradients, batch, floats(2, 8), weights_gradient=True),
        partial(train, rows, batch, floats(2, 8)),
        partial(bevel.Model(folder / "model").score, floats(2, 3), batch, out=None),
        partial(lambda mode: bevel.Model(folder / "model", mode) and None, "copy"),
    ]


def _random(floats, integers, codes, folder):
    def draw(name):
        return lambda *arguments: getattr(bevel.random.Generator(1), name)(*arguments)

    return [
        partial(draw("rand"), (100_000,), "float32", 0, 1, (10, 20)),
        partial(draw("randn"), (3, 4), "float16"),
        partial(draw("randint"), 0, 9, (5,)),
        partial(draw("bernoulli"), floats(5) / 2),
        partial(draw("dropout"), floats(5), 0.5),
        partial(bevel.random.dropout_backward, floats(2), integers(0, 1) > 0, 0.5),
    ]


def _memory(floats, integers, codes, folder):
    x = floats(5)
    bevel.io.save(folder / "arrays", {"x": x}, {"key": "value"})
    return [
        partial(memory.empty, (3, 4), "float32"),
        partial(memory.prefault, x),
        partial(memory.residency, x),
        partial(lambda mode: bevel.io.load(folder / "arrays", mode), "copy"),
    ]


def contents(result):
    """A result as nested lists, to compare."""
    if isinstance(result, q.QTensor | jagged.KeyedJagged):
        return contents(result.values)
    if isinstance(result, dict):
        return contents(list(result.values()))
    if isinstance(result, list | tuple):
        return [contents(part) for part in result]
    return result.tolist() if hasattr(result, "tolist") else result


def with_each_array(call, kind, change):
    """Copies of a call with one argument of that type changed, unless ``change`` gives None."""
    name = getattr(call.func, "__qualname__", type(call.func).__name__)
    for key, argument in [*enumerate(call.args), *call.keywords.items()]:
        if isinstance(argument, kind) and (changed := change(argument)) is not None:
            args = [changed if i == key else old for i, old in enumerate(call.args)]
            keywords = {k: changed if k == key else old for k, old in call.keywords.items()}
            yield f"{name}:{key}:{id(call)}", partial(call.func, *args, **keywords)
