"""Times refcompiler beside eager, Inductor and Torch-TensorRT on one GPU.

    python -m bench.peers

It needs torchvision, transformers and torch-tensorrt. Each contestant compiles in a process of its
own, all at once; then each is timed with the GPU to itself.
"""

import contextlib
import multiprocessing
import statistics
import sys
import threading
import time

import torch

CALLS = 200


def resnet50():
    import torchvision

    return torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)


def bert_base():
    import transformers

    return transformers.BertModel(transformers.BertConfig()), torch.randint(1000, (1, 128))


def eager(model, x):
    return model


def inductor(model, x):
    return torch.compile(model, mode="reduce-overhead")


def torch_tensorrt(model, x):
    import torch_tensorrt

    return torch_tensorrt.compile(model, ir="dynamo", inputs=[x], min_block_size=1)


def torch_tensorrt_with_cuda_graphs(model, x):
    from torch_tensorrt.runtime import set_cudagraphs_mode

    set_cudagraphs_mode(True)
    return torch_tensorrt(model, x)


def refcompiler(model, x, ir="default"):
    import refcompiler

    return refcompiler.compile(model, ir, inputs=[x], require_full_compilation=True)


def refcompiler_through_torch_compile(model, x):
    return refcompiler(model, x, "torch_compile")


def refcompiler_autocast(model, x):
    import refcompiler

    compiled = refcompiler.compile(model, inputs=[x], enable_autocast=True)
    print(next(line for line in refcompiler.explain(compiled).splitlines() if "Autocast" in line))
    return compiled


MODELS = (resnet50, bert_base)
CONTESTANTS = (
    eager,
    inductor,
    torch_tensorrt,
    torch_tensorrt_with_cuda_graphs,
    refcompiler,
    refcompiler_through_torch_compile,
    refcompiler_autocast,
)


@torch.no_grad()
def measure(build, contestant, compiled, turn, rows):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        model, x = build()
        dtype = torch.float32 if contestant is refcompiler_autocast else torch.float16
        model, x = (
            model.eval().to("cuda", dtype),
            x.to("cuda", dtype if x.is_floating_point() else None),
        )
        expected = model(x)[0].float()
        started = time.perf_counter()
        function = contestant(model, x)
        for _ in range(5):
            error = (function(x)[0].float() - expected).norm() / expected.norm()
        notes = f"error {error:.1e}, ready in {time.perf_counter() - started:.0f} s"
    except Exception as failure:
        rows[build.__name__, contestant.__name__] = f"failed: {failure!r:.200}"
        raise
    finally:
        with contextlib.suppress(threading.BrokenBarrierError):
            compiled.wait(timeout=900)
    with turn:
        times = []
        for _ in range(20 + CALLS):
            started = time.perf_counter()
            function(x)
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - started))
    rows[build.__name__, contestant.__name__] = (
        f"{statistics.median(times[20:]):7.3f} ms  ({notes})"
    )


def main():
    if not torch.cuda.is_available():
        sys.exit("bench.peers needs a GPU; `pytest bench/` runs without one")
    jobs = [(build, contestant) for build in MODELS for contestant in CONTESTANTS]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        shared = context.Barrier(len(jobs)), context.Lock(), manager.dict()
        processes = [context.Process(target=measure, args=(*job, *shared)) for job in jobs]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float16, batch 1")
        print(f"Median of {CALLS} synchronised calls; error is relative to eager's output")
        for build, contestant in jobs:
            row = shared[2].get((build.__name__, contestant.__name__), "crashed")
            print(f"{build.__name__:10} {contestant.__name__:34} {row}")
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
