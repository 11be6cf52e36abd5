"""Thirty steps of PyTorch on the GPU. Prints each step's time; with `direct`, Kineto's kernels of steps 11 to 20."""

import json
import sys
import time

import torch

direct = "direct" in sys.argv
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
x = torch.ones(4096, 4096, device="cuda")
profile, seconds, kernels_us = torch.profiler.profile(), [], []
for step in range(1, 31):
    if direct and step == 11:
        profile.start()
    start = time.perf_counter()
    loss = model(x).mean()
    with torch.cuda.nvtx.range("backward"):
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    seconds.append(time.perf_counter() - start)
    if direct and step == 20:
        profile.stop()
        profile.export_chrome_trace("direct.json")
        with open("direct.json") as file:
            kernels_us = [event["dur"] for event in json.load(file)["traceEvents"] if event.get("cat") == "kernel"]
if "cupy" in sys.argv:
    import cupy

    cupy.cuda.nvtx.RangePush("from CuPy")
    cupy.ones(4).sum().get()
    cupy.cuda.nvtx.RangePop()
print(json.dumps({"seconds": seconds, "kernels_us": kernels_us}))
