"""JAX, CuPy, vLLM, cuda-bindings and nvidia-smi, the same bare and under a limit."""

import json
import os
import subprocess
from typing import Any

from gpucheck import apis, probe
from gpucheck.driver import Cuda, CudaError
from gpucheck.probe import MIB, expect
from gpucheck.probes.limits import CHUNK, FRAMEWORK_LIMIT, fill


def jax() -> None:
    """Under a limit it takes its usual 75% at once, which must be of the limit."""
    os.environ["JAX_PLATFORMS"] = "cuda"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true" if probe.limit() else "false"
    library, numpy = probe.load("jax"), probe.load("jax.numpy")
    multiply = library.jit(lambda matrix: (matrix @ matrix)[0, 0])
    expect(float(multiply(numpy.ones((512, 512)))) == 512, "a wrong product")
    statistics = library.devices()[0].memory_stats() or {}
    probe.fact("memory_stats", statistics)
    pool, limit = statistics.get("bytes_limit", 0), probe.limit()
    expect(limit is None or pool <= limit, f"it plans on {probe.size(pool)}")

    def allocate(count: int) -> Any:
        return numpy.zeros(count, dtype=numpy.uint8).block_until_ready()

    fill(allocate, "RESOURCE_EXHAUSTED").clear()
    expect(float(multiply(numpy.ones((512, 512)))) == 512, "a wrong product after the refusal")


def cupy() -> None:
    """Its kernels are compiled by NVRTC and loaded as modules."""
    library = probe.load("cupy")
    total = library.cuda.runtime.memGetInfo()[1]
    expect(probe.limit() in (None, total), f"memGetInfo shows a card of {probe.size(total)}")
    expect(int((library.arange(1000) * 2).sum()) == 999000, "a wrong sum")
    fill(lambda count: library.empty(count, dtype=library.uint8), "OutOfMemoryError").clear()
    # No cached block is this large, so the pool must give its own back.
    expect(int(library.ones(16 * CHUNK, dtype=library.uint8)[-1]) == 1, "a wrong value")
    library.get_default_memory_pool().free_all_blocks()
    probe.witnesses("emptied")


TINY_MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 64,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "vocab_size": 1024,
}


def vllm() -> None:
    """A tiny model with random weights. vLLM sizes its cache by the card that it sees."""
    model = probe.folder() / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(TINY_MODEL))
    os.environ.update(
        HF_HUB_OFFLINE="1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
        # It would compile for minutes.
        VLLM_USE_FLASHINFER_SAMPLER="0",
    )
    library, cuda = probe.load("vllm"), Cuda()
    engine = library.LLM(
        model=str(model),
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype="float16",
        max_model_len=256,
        max_num_seqs=4,
        enforce_eager=True,
        gpu_memory_utilization=0.6 * FRAMEWORK_LIMIT / cuda.get("cuDeviceTotalMem_v2", cuda.device),
    )
    sampling = library.SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, detokenize=False)
    (result,) = engine.generate([{"prompt_token_ids": [3, 4, 5]}], sampling, use_tqdm=False)
    tokens = list(result.outputs[0].token_ids)
    probe.fact("tokens", tokens)
    expect(len(tokens) == 8, f"it made {len(tokens)} tokens")
    probe.witnesses("serving")


def bindings() -> None:
    """They find each function through cuGetProcAddress."""
    probe.load("cuda.bindings")
    driver = probe.load("cuda.bindings.driver")

    def call(name: str, *arguments: object) -> list[Any]:
        status, *results = getattr(driver, name)(*arguments)
        if int(status):
            raise CudaError(name, int(status), status.name)
        return list(results)

    call("cuInit", 0)
    call("cuCtxSetCurrent", *call("cuDevicePrimaryCtxRetain", *call("cuDeviceGet", 0)))
    total = call("cuMemGetInfo")[1]
    expect(probe.limit() in (None, total), f"cuMemGetInfo shows a card of {probe.size(total)}")
    for address in fill(lambda count: call("cuMemAlloc", count)[0]):
        call("cuMemFree", address)
    call("cuMemAlloc", CHUNK)


def nvidia_smi() -> None:
    cuda = Cuda().start()
    apis.linear(cuda, CHUNK)
    probe.fact("table", subprocess.check_output(["nvidia-smi"], text=True, errors="replace"))
    query = ["--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"]
    line = subprocess.check_output(["nvidia-smi", f"--id={cuda.uuid()}", *query], text=True)
    total, used = (int(figure) * MIB for figure in line.split(","))
    probe.answer("nvidia-smi", f"{probe.size(used)} used of {probe.size(total)}")
    expect(probe.limit() in (None, total), f"it shows a card of {probe.size(total)}")
    expect(CHUNK <= used <= total, f"it shows {probe.size(used)} in use")
    probe.witnesses("queried")
