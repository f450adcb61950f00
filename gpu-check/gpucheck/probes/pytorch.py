"""PyTorch, the same bare and under a limit."""

import datetime
import os
from typing import Any

from gpucheck import probe
from gpucheck.probe import GIB, expect
from gpucheck.probes.limits import fill

DEVICE = "cuda"


def start() -> Any:
    torch = probe.load("torch")
    if torch.version.cuda is None:
        raise probe.SkipError("this PyTorch was built without CUDA")
    torch.manual_seed(0)
    seen = torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties(0).total_memory
    probe.fact("total by mem_get_info and by get_device_properties", seen)
    expect(probe.limit() in (None, seen[0]), f"mem_get_info shows a card of {probe.size(seen[0])}")
    return torch


def convolution() -> None:
    """cuDNN's autotuner sizes its workspace by the free memory."""
    torch = start()
    expect(torch.backends.cudnn.is_available(), "this PyTorch has no cuDNN")
    probe.fact("cuDNN version", torch.backends.cudnn.version())
    torch.backends.cudnn.benchmark = True
    images, weights = torch.randn(8, 16, 32, 32), torch.randn(32, 16, 3, 3)
    results = []
    for device in ("cpu", DEVICE):
        kernel = weights.to(device, copy=True).requires_grad_()
        out = torch.nn.functional.conv2d(images.to(device), kernel, padding=1)
        out.square().mean().backward()
        results.append([out.detach().cpu(), kernel.grad.cpu()])
    # TF32 keeps ten bits.
    torch.testing.assert_close(results[1], results[0], rtol=0.02, atol=0.1)
    probe.witnesses("done")


def recovery(settings: str) -> None:
    """Fills the limit, frees it all into the cache, and asks for a block that the cache lacks."""
    if settings:
        os.environ["PYTORCH_ALLOC_CONF"] = os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    torch = start()
    backend = torch.cuda.get_allocator_backend()
    expect((backend == "cudaMallocAsync") == ("backend" in settings), f"the allocator is {backend}")

    def allocate(count: int) -> Any:
        return torch.empty(count // 4, dtype=torch.float32, device=DEVICE)

    tensors = fill(allocate, "OutOfMemoryError")
    if backend == "native":
        expandable = any(part.get("is_expandable") for part in torch.cuda.memory_snapshot())
        expect(expandable == ("expandable" in settings), f"expandable segments: {expandable}")
    # These kernels are loaded only now, with the limit full: the grace is there for this.
    expect(tensors[0].zero_().cos_()[0].item() == 1, "cos(0) is not 1")
    tensors.clear()
    expect(allocate(GIB).fill_(3)[-1].item() == 3, "the large block does not hold its value")
    probe.fact("retries", torch.cuda.memory_stats().get("num_alloc_retries"))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    probe.witnesses("emptied")


def graphs() -> None:
    torch = start()
    matrix, side = torch.ones(256, 256, device=DEVICE), torch.cuda.Stream()
    # cuBLAS must have set itself up before a capture.
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.mm(matrix, matrix)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product = torch.mm(matrix, matrix) + 1
    for value in (1, 2):
        matrix.fill_(value)
        graph.replay()
        expect(product[0, 0].item() == 256 * value**2 + 1, "a replay gave a wrong product")
    probe.witnesses("replayed")


def data_loader() -> None:
    """The workers are forked from a process that has a context, and its batches are pinned."""
    torch = start()
    total = torch.zeros((), dtype=torch.int64, device=DEVICE)
    data = torch.utils.data.TensorDataset(torch.arange(4096))
    loader = torch.utils.data.DataLoader(
        data, batch_size=256, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    for _ in range(2):
        for (batch,) in loader:
            total += batch.to(DEVICE, non_blocking=True).sum()
    expect(total.item() == 4095 * 4096, f"two epochs add up to {total.item()}")
    probe.witnesses("done")


def reduce_as(rank: int, ranks: int) -> None:
    torch = probe.load("torch")
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl",
        init_method=(probe.folder() / "rendezvous").as_uri(),
        timeout=datetime.timedelta(seconds=60),
        world_size=ranks,
        rank=rank,
    )
    values = torch.full((1 << 20,), rank + 1.0, device=DEVICE)
    torch.distributed.all_reduce(values)
    expect(values[-1].item() == ranks * (ranks + 1) / 2, f"the sum is {values[-1].item()}")
    if rank == 0:
        probe.witnesses("reduced")
    torch.distributed.destroy_process_group()


def all_reduce() -> None:
    """Over two GPUs if there are two. With one, NCCL starts up but sends nothing."""
    torch = start()
    ranks = min(2, torch.cuda.device_count())
    probe.fact("ranks", ranks)
    torch.multiprocessing.spawn(reduce_as, args=(ranks,), nprocs=ranks)
