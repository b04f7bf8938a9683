"""What each rank of test_sharded.py does. All ranks can make every rank's batch, and the oracle."""

import os
import re
import resource
import signal
import socket
import struct
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import bevel
from bevel import embedding
from bevel.embedding import Table
from bevel.jagged import KeyedJagged
from bevel.torch import EmbeddingBag, EmbeddingBagCollection, ShardedEmbeddingBagCollection
from bevel.torch._sharded import holder, messages

TABLES = {"items": (101, 8), "users": (37, 5), "flags": (2, 1), "unused": (9, 4)}
FEATURES = {"viewed": "items", "user": "users", "bought": "items", "flag": "flags"}
MODES = {"viewed": "mean", "user": "mean"}
SAMPLES = [(5, 3, 4), (0, 6, 1), (0, 0, 0), (7, 0, 0)]  # for each step and rank


def assert_close(actual, expected, exact=False):
    """Not torch's, whose first call imports for seconds, as does ``backward`` with an argument."""
    actual, expected = (torch.as_tensor(x).detach().numpy() for x in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, *(0, 0) if exact else (1e-5, 1e-6), False)


def pair(optimizer="RowwiseAdagrad", tables=TABLES, mode=MODES, sharding=(), **options):
    """A sharded module, and one process's. Only rank 0's seed counts."""

    def make(kind, seed, **more):
        torch.manual_seed(seed)
        fused = optimizer and getattr(embedding, optimizer)(0.1)
        return kind(tables, FEATURES, mode, optimizer=fused, **options, **more)

    rank = dist.get_rank() if dist.is_initialized() else 0
    return make(ShardedEmbeddingBagCollection, 1 + rank, **dict(sharding)), make(
        EmbeddingBagCollection, 1
    )


def whole_batch(samples, seed, weighted=False, past=0):
    """With a key that no feature reads, and ids up to ``past`` beyond each table's ends."""
    random = np.random.default_rng(seed)
    rows = {"other": 3} | {key: TABLES[FEATURES[key]][0] for key in sorted(FEATURES)}
    lengths = random.integers(6, size=(len(rows), samples))
    ids = np.concatenate(
        [
            random.integers(-past, n + past, k)
            for n, k in zip(rows.values(), lengths.sum(1), strict=True)
        ]
    )
    weights = torch.tensor(random.normal(size=len(ids)), dtype=torch.float32, requires_grad=True)
    return KeyedJagged(list(rows), ids, lengths, weights if weighted else None)


def own_part(batch, first, end):
    """Those samples, whose weights pass their gradient to the whole batch's."""
    places = KeyedJagged(batch.keys, np.arange(len(batch.values)), batch.lengths)
    places = places.select(np.arange(first, end))
    weights = None if batch.weights is None else batch.weights[places.values]
    return KeyedJagged(batch.keys, batch.values[places.values], places.lengths, weights)


def step_both(sharded, single, rank, samples, seed=0, exact=False, scale=1, **batch_options):
    """``scale`` multiplies the ranks' losses."""
    batch = whole_batch(sum(samples), seed, **batch_options)
    first, end = sum(samples[:rank]), sum(samples[: rank + 1])
    own = own_part(batch, first, end)
    out, expected = sharded(own), single(batch)
    assert_close(out, expected[first:end], exact)
    gradient = torch.randn(expected.shape, generator=torch.Generator().manual_seed(seed))
    if own.weights is not None:
        own.weights.retain_grad()
    (expected * gradient).sum().backward()
    if own.weights is not None:
        grads = KeyedJagged(batch.keys, batch.values, batch.lengths, batch.weights.grad.clone())
    (out * gradient[first:end] * scale).sum().backward()
    if own.weights is not None:
        wanted = own_part(grads, first, end).weights * scale
        assert_close(own.weights.grad, wanted, exact)


def assert_same_rows(sharded, single, exact=False):
    for name, shard in sharded.shards.items():
        rows = slice(shard.first_row, shard.first_row + len(shard))
        whole = torch.as_tensor(single.collection.tables[name].dequantize())
        assert_close(torch.as_tensor(shard.dequantize()), whole[rows], exact)
        if sharded.optimizer and name in single.optimizer.state:
            state = torch.from_numpy(sharded.optimizer.state[name])
            assert_close(state, single.optimizer.state[name][rows], exact)
    if sharded.optimizer:
        assert sharded.optimizer.steps == single.optimizer.steps


def train_both(sharded, single, rank, ranks, exact=False, **options):
    assert_same_rows(sharded, single, exact=True)
    for seed, samples in enumerate(SAMPLES):
        step_both(sharded, single, rank, samples[:ranks], seed, exact, **options)
        if sharded.optimizer:
            assert_same_rows(sharded, single, exact)


def equals_one_process(rank, ranks):
    for optimizer in "SGD", "Adagrad", "RowwiseAdagrad", "Adam", "RowwiseAdam", None:
        for placement in "table", "row":
            modules = pair(optimizer, sharding={"placement": placement})
            train_both(*modules, rank, ranks, exact=placement == "table", weighted=True)
    sharded, single = pair(sharding={"placement": "row", "average_gradients": True})
    assert (sharded.width, sharded.columns) == (22, single.collection.columns)
    train_both(sharded, single, rank, ranks, weighted=True, scale=ranks)
    train_both(*pair(mode={"viewed": "max"}), rank, ranks, exact=True)
    for policy in "skip", "row0":
        sharded, single = pair(
            on_bad_id=policy, padding_idx={"viewed": 3, "flag": -2}, sharding={"placement": "row"}
        )
        train_both(sharded, single, rank, ranks, weighted=True, past=9)
        dist.all_reduce(count := torch.tensor(sharded.bad_ids))
        assert count == single.collection.bad_ids > 0


def looks_up_unpooled(rank, ranks):
    tables = {name: (rows, 6) for name, (rows, _) in TABLES.items()}
    options = {"on_bad_id": "skip", "padding_idx": {"viewed": 3}}
    for placement in "table", "row", {"items": "row"}:
        sharded, single = pair("Adam", tables, "none", {"placement": placement}, **options)
        for seed, samples in enumerate(SAMPLES):
            batch = whole_batch(sum(samples[:ranks]), seed, past=2)
            with pytest.raises(ValueError, match=r"\['other'\] have none"):
                sharded(batch)
            batch = batch.permute([3, 1, 4, 2])
            weights = torch.linspace(-1, 2, len(batch.values), requires_grad=True)
            batch = KeyedJagged(batch.keys, batch.values, batch.lengths, weights)
            places = KeyedJagged(batch.keys, np.arange(len(weights)), batch.lengths)
            first, end = sum(samples[:rank]), sum(samples[: rank + 1])
            own, places = own_part(batch, first, end), places.select(np.arange(first, end)).values
            out, expected = sharded(own), single(batch)
            assert_close(out, expected[places], exact=True)
            gradient = torch.randn(expected.shape, generator=torch.Generator().manual_seed(seed))
            (expected * gradient).sum().backward()
            wanted, weights.grad = weights.grad, None
            (out * gradient[places]).sum().backward()
            assert_close(weights.grad[places], wanted[places], exact=True)
            assert_same_rows(sharded, single, exact=True)


def follows_uneven_memory(rank, ranks):
    messages._MOST_NARROW_ROWS = 50  # so that rank 0 is sent int64, and rank 1 int32
    sharded, single = pair(sharding={"memory": (3000, 2000, 0)[rank]})
    assert [(s.rank, s.stop - s.start) for s in sharded.plan.shards["items"]] == [(0, 60), (1, 41)]
    held = [t.rows for t in sharded.shards.values()] + list(sharded.optimizer.state.values())
    assert sum(array.nbytes for array in held) == sharded.plan.used[rank]
    train_both(sharded, single, rank, ranks, weighted=True)
    with pytest.raises(MemoryError, match="the tables do not fit"):
        pair(sharding={"memory": 1000})
    assert sum(pair()[0].plan.memory) < 0.95 * bevel.memory.available()  # the ranks share a host


def uses_a_smaller_group(rank, ranks):
    sharding = {"group": dist.new_group([0, 2]), "placement": "row"}
    if rank == 1:
        with pytest.raises(TypeError, match="a process group that has this rank"):
            pair(sharding=sharding)
    else:
        train_both(*pair(sharding=sharding), rank // 2, 2)
    dist.barrier()


def rounds_halves_as_one_process(rank, ranks):
    for dtype in "float16", "bfloat16":
        sharded, single = pair(mode="sum", dtype=dtype, sharding={"placement": "row"})
        for seed, samples in enumerate(SAMPLES):
            step_both(sharded, single, rank, samples[:ranks], seed)
        assert_same_rows(sharded, single, exact=True)


def equals_torch(rank, ranks):
    """From given tables, of which one is quantized and one frozen."""
    random = np.random.default_rng(0)
    tables = {name: Table(random.normal(size=shape)) for name, shape in TABLES.items()}
    tables["users"] = Table(tables["users"].rows, "int4")
    optimizer = embedding.SGD(0.5, frozen=["flags"])
    sharded = ShardedEmbeddingBagCollection(
        tables, FEATURES, MODES, optimizer=optimizer, placement="row"
    )
    rows = {name: torch.tensor(t.dequantize(), requires_grad=True) for name, t in tables.items()}
    batch, blocks = whole_batch(4 * ranks, 0), []
    for key, name in FEATURES.items():
        ids, lengths = map(torch.from_numpy, batch[key][:2])
        starts, mode = lengths.cumsum(0) - lengths, MODES.get(key, "sum")
        blocks.append(torch.nn.functional.embedding_bag(ids, rows[name], starts, mode=mode))
    expected, out = torch.cat(blocks, 1), sharded(own_part(batch, 4 * rank, 4 * rank + 4))
    assert_close(out, expected[4 * rank : 4 * rank + 4])
    expected.square().sum().backward()
    out.square().sum().backward()
    for name, shard in sharded.shards.items():
        new = rows[name] - (0.5 * rows[name].grad if name == "items" else 0)
        assert_close(torch.tensor(shard.dequantize()), new[shard.first_row :][: len(shard)])


def takes_batches_that_differ_in_kind(rank, ranks):
    sharded, single = pair(None, sharding={"placement": "row"})
    batch = whole_batch(4, rank, weighted=rank == 0)
    keys, ids, lengths, weights = batch.keys, batch.values, batch.lengths, batch.weights
    inverse = np.random.default_rng(rank).integers(4, size=(len(keys), 7))
    for given in (
        KeyedJagged(keys, ids.astype(np.int32 if rank else np.int64), lengths, weights),
        KeyedJagged(keys, np.repeat(ids, 2)[::2], lengths.astype(np.int32), weights),
        KeyedJagged(keys, torch.tensor(ids), torch.tensor(lengths), weights),
        KeyedJagged(keys, ids, lengths, weights, [4] * len(keys), inverse),
    ):
        out, expected = sharded(given), single(given)
        assert_close(out, expected)
        if rank == 0:
            assert_close(*(torch.autograd.grad(x.sum(), weights)[0] for x in (out, expected)))
        else:
            out.sum().backward()
    with torch.no_grad():
        assert not sharded(batch).requires_grad
    with torch.inference_mode():
        assert_close(sharded(batch), single(batch))


def shares_errors(rank, ranks):
    sharded, single = pair(sharding={"placement": "row"})
    good, is_last = whole_batch(3, rank), rank == ranks - 1
    lists = {key: [[0]] for key in FEATURES}
    for bad, error, message in (
        (lists | {"user": [[1, 37]]}, IndexError, "feature 'user' has the id 37 at position 1"),
        (lists | {"viewed": [[-1]]}, IndexError, "feature 'viewed' has the id -1"),
        (lists | {"viewed": [[2**32]]}, IndexError, "feature 'viewed' has the id 4294967296"),
        (lists | {"flag": [[0], [1]]}, ValueError, "the keys differ in their number of bags"),
        ({"user": [[0]]}, ValueError, "the batch lacks the keys"),
        (KeyedJagged.from_lists(lists, dtype="float32"), TypeError, "the ids are float32"),
        ([1, 2], TypeError, "batch is a list"),
    ):
        bad = KeyedJagged.from_lists(bad) if isinstance(bad, dict) else bad
        with pytest.raises(error, match=f"rank {ranks - 1}: {message}"):
            sharded(bad if is_last else good)
    for lr, error, message in (-1, ValueError, "learning rate"), (0.2, RuntimeError, "lr=0.2"):
        sharded.optimizer.lr = lr if is_last else 0.1
        with pytest.raises(error, match=message):
            sharded(good).sum().backward()
    sharded.optimizer.lr = 0.1
    outs = sharded(good), sharded(good)
    for call in (lambda: sharded(good)), outs[1].sum().backward:
        with pytest.raises(RuntimeError, match="must make the same calls"):
            (call if is_last else outs[0].sum().backward)()
    train_both(sharded, single, rank, ranks)  # nothing has changed, and all are still in step

    weighted = whole_batch(3, rank, weighted=is_last)
    outs = sharded(weighted), sharded(weighted)
    outs[0].sum().backward()
    with pytest.raises(RuntimeError, match="the rows have changed"):
        outs[1].sum().backward()
    with pytest.raises(ValueError, match="the ranks differ in tables"):
        pair(tables=TABLES | {"items": (101 + is_last, 8)})
    with pytest.raises(ValueError, match=f"rank {ranks - 1}: mode is 'median'"):
        pair(mode="median" if is_last else "sum")


def keeps_replicas_equal(rank, ranks):
    def train(bags, batch):
        model = torch.nn.Sequential(bags, torch.nn.Linear(4, 1))
        parallel = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            parallel(batch).sum().backward()
            optimizer.step()
        with torch.no_grad():
            own = model(KeyedJagged.from_lists({"f": [[0, 1]]}) if batch is keyed else ids * 0)
        dist.all_gather(all_ranks := [own.clone() for _ in range(ranks)], own)
        assert torch.equal(*all_ranks)

    def collection(kind=EmbeddingBagCollection, **options):
        return kind({"t": (8, 4)}, {"f": "t"}, **options)

    torch.manual_seed(rank)
    ids, keyed = torch.tensor([[rank]]), KeyedJagged.from_lists({"f": [[rank]]})
    sgd, sharded = embedding.SGD(0.1), ShardedEmbeddingBagCollection
    train(EmbeddingBag(8, 4), ids)
    train(collection(), keyed)
    train(collection(optimizer=sgd).requires_grad_(False), keyed)
    train(collection(sharded, optimizer=sgd), keyed)
    train(collection(sharded, optimizer=sgd).requires_grad_(False), keyed)
    alone = [dist.new_group([each]) for each in range(ranks)][rank]
    for bags, batch in (
        (EmbeddingBag(8, 4, optimizer=sgd), ids),
        (collection(optimizer=sgd), keyed),
        (collection(sharded, optimizer=sgd, group=alone), keyed),
    ):
        with pytest.raises(RuntimeError, match=r"would train (its own table|rows of their own)"):
            train(bags, batch)
    half_frozen = collection(sharded, optimizer=sgd).requires_grad_(rank == 0)
    with pytest.raises(RuntimeError, match="trains no rows"):
        half_frozen(keyed)


def trains_under_fsdp(rank, ranks):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (ranks,))
    torch.manual_seed(0)
    theirs, ids = torch.nn.EmbeddingBag(8, 4), torch.tensor([[rank, 5]])
    ours = EmbeddingBag.from_torch(theirs)
    fused = EmbeddingBag.from_torch(theirs, optimizer=embedding.SGD(0.1))
    for module in ours, theirs:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(2):
            module(ids).square().sum().backward()
            optimizer.step()
    assert_close(ours.weight.full_tensor(), theirs.weight.full_tensor())
    with pytest.raises(RuntimeError, match="would train its own table"):
        fully_shard(fused, mesh=mesh)(ids)


def identifies_its_rows(rank, ranks, folder):
    def make(last, memory=100):
        tables = {"t": Table(np.float32([[1], [2], [3], [last]]))}
        return ShardedEmbeddingBagCollection(tables, {"f": "t"}, placement="row", memory=memory)

    holder._BLOCK_VALUES = 1  # so that every rank has some

    layers = [(np.ones((1, 1), np.float32), None)], [(np.ones((1, 2), np.float32), None)]
    with pytest.raises(ValueError, match="shard"):
        bevel.model.save(f"{folder}/model", make(4).shards, {"f": "t"}, *layers)
    state = make(4).state_dict()
    dist.broadcast(state["_extra_state"], 0)
    for memory in 100, (300, 100)[rank]:  # the same split, and another
        make(4, memory).load_state_dict(state)
    with pytest.raises(ValueError, match="other rows than these"):
        make(5).load_state_dict(state)


def _tcp_bytes():
    """What this process has written to its sockets, by the kernel's ``struct tcp_info``."""
    total = 0
    for entry in Path("/proc/self/fd").iterdir():
        if entry.is_socket():
            with socket.socket(fileno=os.dup(int(entry.name))) as own:
                if own.proto == socket.IPPROTO_TCP:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 216)
                    waiting, sent, repeated = struct.unpack("144xI52xQQ", info)
                    total += waiting + sent - repeated
    return total


def sends_the_documented_bytes(rank, ranks):
    samples, dim, ids = 2000, 16, 6
    values = np.random.default_rng(0).integers(1000, size=samples * ids)
    for placement, shards in ("table", 1), ("row", ranks):
        for weights in None, torch.ones(len(values)), torch.ones(len(values), requires_grad=True):
            sharded = ShardedEmbeddingBagCollection(
                {"t": (1000, dim)}, {"f": "t"}, optimizer=embedding.SGD(0.1), placement=placement
            )
            batch = KeyedJagged(["f"], values, np.full(samples, ids), weights)
            before = sharded.bytes_sent, _tcp_bytes()
            sharded(batch).sum().backward()
            counts = torch.tensor([sharded.bytes_sent, _tcp_bytes()])
            dist.all_reduce(counts := counts - torch.tensor(before))
            per_id = 4 if weights is None else 12 if weights.requires_grad else 8
            per_sample = per_id * ids + shards * (4 + 8 * dim)
            pairs = ranks * (ranks - 1)
            documented = (ranks - 1) * samples * per_sample + 120 * pairs
            assert counts[0] == documented
            assert 0 <= counts[1] - documented <= 7 * 192 * pairs  # gloo adds 192 to a message


def holds_only_its_share(rank, ranks, folder):
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    pair()[0].save(f"{folder}/small")  # so that the code is paged in
    before, share = peak(), 16 << 20
    tables = {"t": (ranks * share // 256, 64)}
    sharded = ShardedEmbeddingBagCollection(tables, {"f": "t"}, placement="row")
    sharded.save(folder)
    assert peak() - before < 1.5 * share
    sharded.load(folder)
    assert peak() - before < 2.5 * share  # with the pages of the file, which the system may drop


def _trained(rank, ranks, placement, steps=3, **options):
    """Sums give the same rows with any number of ranks, bit for bit."""
    options = {"mode": "sum", "dtype": "bfloat16", **options}
    sharded, single = pair(sharding={"placement": placement}, **options)
    for seed in range(steps):
        step_both(sharded, single, rank, [6 // ranks] * ranks, seed)
    return sharded, single


def saves(rank, ranks, folder, placement, optimizer="Adagrad"):
    _trained(rank, ranks, placement, optimizer=optimizer)[0].save(folder, {"rank": rank})


def loads(rank, ranks, folder, placement, optimizer="Adagrad", steps=3):
    _, single = _trained(rank, ranks, placement, steps, optimizer=optimizer)
    torch.manual_seed(99)
    sharded = ShardedEmbeddingBagCollection(
        TABLES,
        FEATURES,
        dtype="bfloat16",
        optimizer=getattr(embedding, optimizer)(0.1),
        placement=placement,
    )
    assert sharded.load(folder) == {"rank": 0}
    assert_same_rows(sharded, single, exact=True)
    step_both(sharded, single, rank, [2] * ranks)
    assert_same_rows(sharded, single, exact=True)


def refuses_to_load(rank, ranks, folder, message):
    sharded, single = _trained(rank, ranks, "row", 1, optimizer="Adagrad")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        sharded.load(folder)
    assert_same_rows(sharded, single, exact=True)


def fails_to_save(rank, ranks, folder):
    sharded, _ = _trained(rank, ranks, "row", 1)
    with pytest.raises(TypeError, match="extra would not load"):
        sharded.save(folder, Path())
    elsewhere = Path(folder).with_name("elsewhere")
    elsewhere.mkdir(exist_ok=True)
    with pytest.raises(FileNotFoundError, match="all ranks need the same folder"):
        sharded.save(elsewhere if rank else folder, {})
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    with pytest.raises(OSError, match=r"rank 1: .*too large"):
        sharded.save(folder, {})


def fails_to_update(rank, ranks, folder):
    def run_out(*_):
        raise MemoryError

    sharded, single = _trained(rank, ranks, "row", 1)
    sharded.save(folder)
    batch = whole_batch(3, rank)
    outs = sharded(batch), sharded(batch)
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            patch.setattr(sharded._holder, "step", run_out)
        with pytest.raises(MemoryError, match="rank 1"):
            outs[0].sum().backward()
    for call in outs[1].sum().backward, lambda: sharded(batch), lambda: sharded.save(folder):
        with pytest.raises(RuntimeError, match="left half done"):
            call()
    sharded.load(folder)
    step_both(sharded, single, rank, [2] * ranks)
    assert_same_rows(sharded, single, exact=True)


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def loses_a_rank(rank, ranks, folder, victim, when):
    timeout = 4 if when == "frozen" else 100  # a rank that has ended is noticed without it
    sharded, _ = pair("Adagrad", sharding={"placement": "row", "timeout": timeout})
    batch = whole_batch(3, rank)

    def job():
        out = sharded(batch)
        if rank == victim and when in ("backward", "frozen"):
            os.kill(os.getpid(), signal.SIGSTOP if when == "frozen" else signal.SIGKILL)
        out.sum().backward()
        if rank == victim and when == "writing":  # the kernel kills it in the middle of its file
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        if rank == victim and when == "committing":
            bevel.io.save = _die
        sharded.save(folder, {})

    start = time.monotonic()
    with pytest.raises(RuntimeError, match="a rank has died or was silent"):
        job()
    assert time.monotonic() - start < 20
    with pytest.raises(RuntimeError, match="an earlier exchange broke off"):
        sharded.save(folder)
