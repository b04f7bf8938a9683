"""torch's own GPU tensors. These need a GPU, so only `make gpu-check` runs them."""

import pytest
import torch

import bevel
import bevel.torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")


def test_work_follows_the_current_stream():
    lengths = torch.zeros(1 << 20, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The first rounds may wait, since they load kernels and allocate.
        for cycles in (1, 1, 1_000_000_000):
            torch.cuda._sleep(cycles)
            lengths += 1
            offsets = bevel.jagged.lengths_to_offsets(lengths)
        assert not torch.cuda.current_stream().query()
        assert offsets.device == lengths.device
        assert offsets[-1].item() == 3 << 20


def test_a_device_array_is_shared_without_a_copy():
    there = bevel.gpu.to_device([1.0, 2.0], torch.device("cuda", 0))
    torch.from_dlpack(there).mul_(3)
    assert there.to_host().tolist() == [3, 6]


@pytest.mark.skipif(bool(torch.version.hip), reason="rocRAND makes floats by another formula")
@pytest.mark.parametrize("count", [1, 1001, 3_000_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_uniform_draws_are_torch_s(count, dtype):
    theirs = torch.Generator("cuda").manual_seed(11)
    ours = bevel.random.Generator(11, device=torch.device("cuda", 0))
    for _ in range(2):
        expected = torch.rand(count, dtype=dtype, device="cuda", generator=theirs)
        assert torch.equal(ours.rand(count, dtype, out=torch.empty_like(expected)), expected)
        assert ours.offset == theirs.get_offset()


def test_scratch_comes_from_torch_and_goes_back():
    whole = torch.arange(1 << 24, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    bevel.gpu.copy(whole[:-1], whole[1:])  # which stages the overlap
    assert torch.cuda.max_memory_allocated() >= before + whole[1:].nbytes
    assert torch.cuda.memory_allocated() == before
    assert whole[-1].item() == len(whole) - 2


def test_another_library_s_array_is_ready_on_torch_s_stream():
    cupy = pytest.importorskip("cupy")
    lengths, out = cupy.zeros(1000, "int32"), torch.empty(1001, dtype=torch.int32, device="cuda")
    for cycles in (1, 200_000_000):
        torch.cuda._sleep(cycles)  # on the default stream, which is CuPy's too
        lengths += 1
        with torch.cuda.stream(torch.cuda.Stream()):
            bevel.jagged.lengths_to_offsets(lengths, out=out)
    assert out[-1].item() == 2000


def test_a_host_mapped_table_serves_cuda_ids():
    table = bevel.memory.empty(
        (1000, 16), "float32", kind="host_mapped", device=torch.device("cuda", 0)
    )
    table[:] = torch.arange(1000.0)[:, None].numpy()
    ids, starts = torch.tensor([5, 7, 999], device="cuda"), torch.tensor([0, 2], device="cuda")
    assert bevel.embedding.bag(table, ids, starts)[:, 0].tolist() == [12, 999]


def test_enable_takes_over_no_gpu_operator():
    from torchvision.ops import deform_conv2d

    bevel.torch.enable()
    before = bevel.torch.stats()
    deform_conv2d(*(torch.ones(1, channels, 1, 1, device="cuda") for channels in (1, 2, 1)))
    assert bevel.torch.stats() == before


@pytest.mark.parametrize("kind", [None, "host_mapped", "managed"])
def test_a_module_trains_in_its_backward_pass_as_on_the_cpu(kind):
    rows, ids = torch.randn(500, 128), torch.randint(500, (64, 20))
    trained = []
    for device in ("cpu", "cuda"):
        table = bevel.embedding.Table(rows)
        is_mapped = kind and device == "cuda"
        module = bevel.torch.EmbeddingBag(
            *rows.shape,
            optimizer=bevel.embedding.RowwiseAdagrad(0.1),
            table=table.to(torch.device("cuda", 0), kind) if is_mapped else table,
        )
        if not is_mapped:
            module.to(device)
        for _ in range(3):
            module(ids.to(device)).square().sum().backward()
        torch.cuda.synchronize()
        assert module.optimizer.steps == 3
        trained.append(module.weight.detach().cpu())
    assert torch.equal(*trained)
    assert not torch.equal(trained[0], rows)
