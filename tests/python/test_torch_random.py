import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from random_model import Model
from torch import nn
from torch.cuda import manual_seed as manual_seed_imported_early
from torch.nn import functional as F
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import bevel.torch
from bevel.random import Generator
from bevel.torch import UnmatchedDrawWarning, cuda_generator, cuda_random

strict = pytest.mark.filterwarnings("error::bevel.torch.UnmatchedDrawWarning")

LIKE, N = (1, 256), 3000
X = torch.linspace(0, 1, N)
DRAWS = {
    "rand": (lambda: torch.rand(N), lambda g: g.rand(N)),
    "rand out": (lambda: torch.rand(N, out=torch.empty(0)), lambda g: g.rand(N)),
    "rand_like": (lambda: torch.rand_like(X.double()), lambda g: g.rand(N, "float64")),
    "default generator": (
        lambda: torch.rand(N, generator=torch.default_generator),
        lambda g: g.rand(N),
    ),
    "randn": (lambda: torch.randn(N), lambda g: g.randn(N)),
    "randn_like": (lambda: torch.randn_like(X.half()), lambda g: g.randn(N, "float16")),
    "complex": (
        lambda: torch.view_as_real(torch.randn(N, dtype=torch.cfloat)),
        lambda g: g.randn((N, 2), std=1 / 2**0.5),
    ),
    "normal": (lambda: torch.normal(2, 3, (N,)), lambda g: g.randn(N, mean=2, std=3)),
    "normal mean": (lambda: torch.normal(X, 3), lambda g: g.randn(N, std=3) + X.numpy()),
    "normal std": (lambda: torch.normal(1, X), lambda g: g.randn(N) * X.numpy() + 1),
    "normal out": (
        lambda: torch.normal(X, X, out=torch.empty(0)),
        lambda g: g.randn(N) * X.numpy() + X.numpy(),
    ),
    "randint": (lambda: torch.randint(-3, 9, (N,)), lambda g: g.randint(-3, 9, N)),
    "randint_like": (lambda: torch.randint_like(X, 7), lambda g: g.randint(0, 7, N, "float32")),
    "random_": (lambda: X.long().random_(), lambda g: g.randint(0, 2**63, N)),
    "random_ float": (lambda: X.clone().random_(), lambda g: g.randint(0, 2**24 + 1, N, "float32")),
    "bernoulli": (lambda: torch.bernoulli(X), lambda g: g.bernoulli(X)),
    "bernoulli out": (lambda: torch.bernoulli(X, out=torch.empty(0)), lambda g: g.bernoulli(X)),
    "bernoulli_": (lambda: X.clone().bernoulli_(0.3), lambda g: g.bernoulli(0.3, N)),
    "transposed": (
        lambda: torch.zeros(60, 50).t().uniform_(-1, 2),
        lambda g: g.rand((60, 50), low=-1, high=2).T,
    ),
    "with gaps": (lambda: torch.zeros(N, 2)[:, 0].normal_(), lambda g: g.randn(N)),
    "nn.Linear": (
        lambda: nn.Linear(100, 30, bias=False).weight.detach(),
        lambda g: g.rand((30, 100), low=-0.1, high=0.1),
    ),
    "nn.Embedding": (lambda: nn.Embedding(100, 30).weight.detach(), lambda g: g.randn((100, 30))),
    "dropout": (lambda: nn.Dropout(0.2)(X), lambda g: g.dropout(X, 0.2)[0]),
    "dropout unaligned": (
        lambda: F.dropout(X[2:-2], 0.2),
        lambda g: g.dropout(X[2:-2], 0.2, width=2)[0],
    ),
    "dropout with gaps": (
        lambda: F.dropout(X[::2], 0.2),
        lambda g: g.dropout(X[::2], 0.2, width=1)[0],
    ),
    "dropout transposed": (
        lambda: F.dropout(X.view(60, 50).t(), 0.2),
        lambda g: g.dropout(X.view(60, 50), 0.2)[0].t(),
    ),
    "dropout in place": (
        lambda: F.dropout(X.clone(), 0.5, inplace=True),
        lambda g: X.numpy() * g.bernoulli(0.5, N) * 2,
    ),
    "dropout2d": (
        lambda: F.dropout2d(torch.ones(5, 8, 1, 1), 0.5),
        lambda g: g.bernoulli(0.5, (5, 8, 1, 1)) * 2,
    ),
    "dropout of none": (lambda: F.dropout(X, 0), lambda g: X),
    "dropout of all": (lambda: F.dropout(X, 1), lambda g: X * 0),
    "dropout in evaluation": (lambda: F.dropout(X, 0.5, False), lambda g: X),
}


@strict
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_draws(mode):
    expected = Generator(5, like=LIKE)
    with cuda_random(5, LIKE) as g, mode():
        for name, (in_torch, native) in DRAWS.items():
            np.testing.assert_array_equal(in_torch(), native(expected), name)
            assert g.offset == expected.offset, name


def test_published_values():
    with cuda_random():
        torch.manual_seed(42)
        assert f"{nn.Linear(1, 1).weight.item():.4f}" == "0.2259"
        torch.manual_seed(3)
        np.testing.assert_array_equal(
            F.dropout(X.half()), Model(3).dropout(X.half().numpy(), 0.5)[0]
        )


def test_leaving_restores_torch():
    torch.manual_seed(1)
    before = torch.rand(3), F.dropout(X)
    torch.manual_seed(1)
    with pytest.raises(KeyError), cuda_random() as outer:  # noqa: PT012
        assert outer.seed == 1
        with cuda_random(2):
            np.testing.assert_array_equal(torch.rand(3), Generator(2).rand(3))
        np.testing.assert_array_equal(torch.rand(3), Generator(1).rand(3))
        raise KeyError
    torch.testing.assert_close((torch.rand(3), F.dropout(X)), before, rtol=0, atol=0)
    with cuda_random(outer):
        np.testing.assert_array_equal(torch.rand(3), Generator(1, 4).rand(3))


def test_state_functions():
    with cuda_random() as g:
        torch.set_rng_state(torch.tensor([123, *[0] * 7, 40, *[0] * 7], dtype=torch.uint8))
        assert (torch.initial_seed(), g.offset) == (123, 40)
        with torch.random.fork_rng():
            first = torch.rand(5)
            torch.manual_seed(0)
        assert torch.equal(torch.rand(5), first)
        assert torch.get_rng_state().tolist() == [123, *[0] * 7, 44, *[0] * 7]
        with pytest.raises(RuntimeError, match=r"bernoulli_.*p is 2"):
            X.clone().bernoulli_(2)
        assert g.offset == 44


UNMATCHED = {
    "exponential_": lambda: X.clone().exponential_(),
    "randperm": lambda: torch.randperm(50),
    "multinomial": lambda: torch.multinomial(X, 9, True),
    "poisson": lambda: torch.poisson(X),
    "rrelu": lambda: F.rrelu(-X, training=True),
    "_standard_gamma": lambda: torch.distributions.Gamma(X + 1, 1).sample(),
    "random_ without bounds": lambda: X.int().random_(),
    "scaled_dot_product_attention": lambda: F.scaled_dot_product_attention(
        *[X.view(1, 30, 100)] * 3, dropout_p=0.5
    ),
    "lstm": lambda: nn.LSTM(100, 4, 2, dropout=0.5)(X.view(30, 100))[0],
}


@pytest.mark.parametrize("name", UNMATCHED)
def test_other_draws_warn_and_follow_the_16_bytes(name):
    with cuda_random(1):
        state = torch.get_rng_state().clone()
        with pytest.warns(UnmatchedDrawWarning, match=name) as caught:
            first, second = UNMATCHED[name](), UNMATCHED[name]()
        torch.set_rng_state(state)
        with pytest.warns(UnmatchedDrawWarning):
            assert torch.equal(UNMATCHED[name](), first)
    assert not torch.equal(first, second)
    assert len(caught) == 2
    assert "bevel/torch" not in caught[0].filename


def test_a_generator_of_the_callers_own_is_kept():
    expected = torch.rand(4, generator=torch.Generator().manual_seed(3))
    with cuda_random(1) as g, pytest.warns(UnmatchedDrawWarning, match="uniform_ with a generator"):
        assert torch.equal(torch.rand(4, generator=torch.Generator().manual_seed(3)), expected)
    assert g.offset == 0


@strict
def test_a_gpu_generator_of_the_callers_own():
    def check(own):
        expected = Generator(10, like=LIKE)
        assert isinstance(own, torch.Generator)
        assert own.device.type == "cpu"  # diffusers refuses any other for a pipeline on the CPU
        np.testing.assert_array_equal(torch.randn(N, generator=own), expected.randn(N))
        assert (own.initial_seed(), own.get_offset()) == (10, expected.offset)
        copies = own.clone_state(), copy.deepcopy(own), pickle.loads(pickle.dumps(own))
        state, following = own.get_state(), expected.rand(N)
        for each in own, *copies:
            np.testing.assert_array_equal(X.clone().uniform_(generator=each), following)
        np.testing.assert_array_equal(torch.rand(N, generator=own.set_state(state)), following)

    check(cuda_generator(10, LIKE))
    with cuda_random(1, LIKE) as g:
        check(cuda_generator(Generator(10, like=LIKE)))
        kept = cuda_generator(10, LIKE)
        if not torch.cuda.is_available():
            check(torch.Generator("cuda").manual_seed(10))
            kept = torch.Generator(device=torch.device("cuda:0")).manual_seed(10)
    assert g.offset == 0
    check(kept)


@strict
def test_torch_cudas_seeds_and_states():
    cuda, cpu_state = torch.cuda, torch.default_generator.get_state()
    seeders = [manual_seed_imported_early]
    with cuda_random(1) as g:
        seeders += [cuda.manual_seed, cuda.manual_seed_all, cuda.random.manual_seed]
        for seed, seeder in enumerate(seeders, 5):
            seeder(seed)
            np.testing.assert_array_equal(torch.rand(3), Generator(seed).rand(3))
            assert cuda.initial_seed() == seed
        state, states = cuda.get_rng_state(), cuda.get_rng_state_all()
        assert state.tolist() == states[0].tolist() == [8, *[0] * 7, 4, *[0] * 7]
        cuda._set_rng_state_offset(40)
        assert cuda._get_rng_state_offset("cuda:0") == g.offset == 40
        cuda.set_rng_state(state)
        with torch.random.fork_rng(devices=[0]):
            cuda.seed()
            assert g.seed != 8
        assert (g.seed, g.offset) == (8, 4)
        cuda.manual_seed(0)
        cuda.set_rng_state_all(states)
        assert (g.seed, g.offset) == (8, 4)
        if hasattr(torch.accelerator, "random"):
            assert torch.accelerator.random.get_rng_state().tolist() == state.tolist()
            assert torch.accelerator.random.initial_seed() == 8
        if not cuda.is_available():
            assert cuda.default_generators[0].get_offset() == 4
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_a_gpu_runs_cpu_state_goes_to_the_cpu():
    state = torch.Generator().manual_seed(9).get_state()
    with cuda_random(1) as g:
        torch.set_rng_state(state)
    assert (g.seed, torch.initial_seed()) == (1, 9)


class Noisy(data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return F.dropout(index + torch.randn(4)) * torch.empty(()).exponential_()


class Shuffler(data.Sampler):
    def __iter__(self):
        yield from torch.rand(6).argsort().tolist()


def _loaded(**options):
    return torch.cat(list(data.DataLoader(Noisy(), 2, **options)))


def _cropped():
    from torchvision.transforms import v2

    return v2.RandomResizedCrop(4)(X.view(1, 50, 60))


ON_THE_CPU = {
    "loader": _loaded,
    "shuffled": lambda: _loaded(shuffle=True),
    "own generator": lambda: _loaded(shuffle=True, generator=torch.Generator()),
    "workers": lambda: _loaded(shuffle=True, num_workers=1, multiprocessing_context="fork"),
    "collation": lambda: _loaded(collate_fn=lambda rows: torch.rand(len(rows))),
    "weighted": lambda: list(data.WeightedRandomSampler([1, 2, 3], 20)),
    "own sampler": lambda: list(Shuffler()),
    "dataset": lambda: Noisy()[1],
    "random_split": lambda: data.random_split(range(20), [10, 10])[0].indices,
    "transform": _cropped,
}


@strict
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_what_a_gpu_run_draws_on_its_cpu_stays_there(name):
    torch.manual_seed(3)
    expected = [ON_THE_CPU[name]() for _ in range(2)]
    with cuda_random():
        torch.manual_seed(3)
        for epoch, numbers in enumerate(expected):
            np.testing.assert_array_equal(ON_THE_CPU[name](), numbers)
            np.testing.assert_array_equal(torch.rand(3), Generator(3, 4 * epoch).rand(3))


def test_a_dataset_may_enter_the_context_itself():
    class Seeded(Noisy):
        def __getitem__(self, index):
            with cuda_random(index):
                return torch.rand(3)

    for index, row in enumerate(data.DataLoader(Seeded(), None)):
        np.testing.assert_array_equal(row, Generator(index).rand(3))


def test_inductors_own_generator_is_reported():
    # What Inductor generates for the seeds; compiling a real function would take a minute.
    source = "torch.ops.aten.randint.low_out(-2**63, 2**63 - 1, [2], out=torch.empty(2).long())"
    with cuda_random(1), pytest.warns(UnmatchedDrawWarning, match="Inductor"):
        exec(source, {"__name__": "torch._inductor.runtime.compile_tasks.c", "torch": torch})


@strict
def test_each_thread_keeps_its_numbers():
    def draws():
        return torch.rand(N), F.dropout(X), torch.randperm(9), torch.get_rng_state()

    def imitate(seed):
        with cuda_random(seed), ThreadPoolExecutor() as started_inside:
            both_inside.wait()
            return started_inside.submit(torch.rand, 3).result()

    def switch():
        while not done.is_set():
            with cuda_random(0):
                np.testing.assert_array_equal(torch.rand(3), Generator(0).rand(3))

    both_inside, done = threading.Barrier(2), threading.Event()
    torch.manual_seed(1)
    expected = draws()
    with ThreadPoolExecutor(2) as pool:
        for seed, numbers in enumerate(pool.map(imitate, range(2))):
            np.testing.assert_array_equal(numbers, Generator(seed).rand(3))
        switching = pool.submit(switch)
        try:
            for _ in range(30):
                torch.manual_seed(1)
                torch.testing.assert_close(draws(), expected, rtol=0, atol=0)
        finally:
            done.set()
        switching.result()


def _gradients(wrap, dropout):
    torch.manual_seed(0)
    first, second = nn.Linear(16, 32), nn.Linear(32, 8)

    def block(x):
        hidden = dropout(first(x), 0.5) * torch.rand(32) * torch.empty(32).exponential_()
        return dropout(second(hidden).tanh(), 0.3)

    x = torch.randn(4, 16, requires_grad=True)
    (wrap(block, x) + wrap(block, x) * torch.randn(8)).square().sum().backward()
    return x.grad, first.weight.grad, second.weight.grad, torch.get_rng_state()


@pytest.mark.filterwarnings("ignore::bevel.torch.UnmatchedDrawWarning")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("dropout", [F.dropout, bevel.torch.dropout])
def test_checkpointing(reentrant, dropout):
    def checkpointed(block, x, preserve=True):
        return checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=preserve)

    def plain(block, x):
        return block(x)

    torch.testing.assert_close(_gradients(checkpointed, dropout), _gradients(plain, dropout))
    with cuda_random():
        expected = _gradients(plain, F.dropout)
        torch.testing.assert_close(_gradients(checkpointed, dropout), expected)
        unrestored = _gradients(lambda *args: checkpointed(*args, preserve=False), dropout)
        assert not torch.allclose(unrestored[0], expected[0])


def test_recomputing_after_the_context_fails_aloud():
    with cuda_random():
        y = checkpoint(F.dropout, X.clone().requires_grad_(), use_reentrant=False)
    with pytest.raises(RuntimeError, match="size"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputing_with_other_numbers_fails_aloud(reentrant):
    x, g = X.clone().requires_grad_(), Generator(3)

    def enters(x):
        with cuda_random(g):
            return F.dropout(x).sin()

    with pytest.raises(RuntimeError, match="cannot rewind"):
        checkpoint(enters, x, use_reentrant=reentrant).sum().backward()
    with cuda_random(like="H100"):
        y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    with cuda_random(), pytest.raises(RuntimeError, match="forward pass drew like"):
        y.sum().backward()


@strict
def test_the_default_generator_as_an_object():
    with cuda_random(1) as g:
        default = torch.manual_seed(5)
        state = default.get_state()
        first = torch.rand(2, generator=default)
        np.testing.assert_array_equal(first, Generator(5).rand(2))
        assert torch.equal(torch.rand(2, generator=default.set_state(state)), first)
        torch.default_generator.manual_seed(5)
        assert torch.equal(torch.rand(2), first)
        nn.RReLU().eval()(X)
        assert g.offset == 4
    assert default.manual_seed(2).initial_seed() == 2


def test_dropout_without_a_mask_works_wherever_torchs_does():
    assert set(torch.func.grad(lambda x: bevel.torch.dropout(x).sum())(X).tolist()) == {0, 2}
    assert bevel.torch.dropout(X.to("meta")).is_meta


def test_dropout_without_a_mask():
    x = torch.randn(2, 4, 3, 2, dtype=torch.float64).to(memory_format=torch.channels_last)
    x.requires_grad_()

    def seeded(dropout, x):
        torch.manual_seed(2)
        return dropout(x, 0.4)

    saved = []
    with cuda_random():
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            ours = seeded(bevel.torch.dropout, x)
        assert not saved
        assert torch.equal(ours, seeded(F.dropout, x))
        assert ours.stride() == x.stride()
        assert torch.autograd.gradcheck(lambda x: seeded(bevel.torch.dropout, x), x)
        assert torch.autograd.gradgradcheck(lambda x: seeded(bevel.torch.dropout, x), x)
