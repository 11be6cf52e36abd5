"""Steps of a PyTorch loop: one for each step of the optimizer, from the batch or forward pass that led to it."""

from __future__ import annotations

import sys
from _thread import get_ident

from . import hooks
from .steps import FUNCTION, OPTIMIZER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .probe import Probe

_MAX_INFERENCE_CALLS = 10_000


def install(probe: Probe) -> None:
    probe.when_imported("torch", "search for steps", lambda torch: _Loop(probe, torch).hook())


class _Loop:
    def __init__(self, probe: Probe, torch: Any) -> None:
        self._probe, self._steps, self._torch = probe, probe.steps, torch
        self._forward_hook: Any = None
        self._inferences = 0
        self._trained: int | None = None  # the module whose forward pass began the last step, by id
        self._uses_compiler = self._is_guess = False
        self._is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)
        self._on_forward = self._outside_graphs(self._forward_begins)

    def hook(self) -> None:
        torch, probe = self._torch, self._probe
        stepped = probe.guarded(self._stepped)
        # The compiler breaks its graph at an optimizer's step in any case.
        undisturbed = getattr(torch, "_disable_dynamo", lambda function: function)
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(
            undisturbed(lambda optimizer, *_: stepped(optimizer))
        )
        hooks.observe(torch.autograd, "backward", self._outside_graphs(self._backward_begins))
        hooks.observe(torch, "compile", probe.guarded(self._compiler_used))
        loading = torch.utils.data.dataloader
        probe.record_input(loading._BaseDataLoaderIter, "__next__", lambda: not self._is_compiling())
        probe.record_input(loading.DataLoader, "__iter__", lambda: not self._is_compiling(), gives_batch=False)
        self._await_forward()

    def _outside_graphs(self, function: Any) -> Any:
        guarded = self._probe.guarded(function)

        def call(*args: Any, **_: Any) -> None:
            if not self._is_compiling():
                guarded(*args)

        return call

    def _await_forward(self) -> None:
        """The hook slows every module's call, so it is there only between one step's end and the next one's start."""
        if self._forward_hook is None and not self._uses_compiler:
            self._forward_hook = self._torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)

    def _stop_waiting(self) -> None:
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _forward_begins(self, module: Any, *_: Any) -> None:
        steps = self._steps
        if get_ident() != steps.thread:
            return
        has_gradients = self._torch.is_grad_enabled()
        self._probe.offer_tracer("torch")
        if has_gradients and (module.training or self._trained is None):
            self._trained = id(module) if module.training else None
            self._stop_waiting()
            self._work()
        elif id(module) == self._trained and not module.training:
            steps.pause()
        elif steps.count:
            steps.other_call(id(module))
        else:  # Inference, so far. If training follows, its first backward pass begins a step.
            self._inferences += 1
            if self._inferences > _MAX_INFERENCE_CALLS:
                self._stop_waiting()

    def _backward_begins(self, *_: Any) -> None:
        self._is_guess = False
        self._work()

    def _work(self) -> None:
        if self._steps.source >= FUNCTION:
            self._probe.prefer_tracer("torch")
            self._steps.work(OPTIMIZER)

    def _stepped(self, optimizer: Any) -> None:
        self._probe.prefer_tracer("torch")
        self._steps.updated(OPTIMIZER, id(optimizer))
        self._await_forward()
        if self._uses_compiler and self._steps.source == OPTIMIZER and self._steps.is_done:
            self._steps.work(OPTIMIZER)
            self._is_guess = True

    def _compiler_used(self, *_: Any, **__: Any) -> None:
        """A global hook makes compiled modules warn and recompile. So each step begins as the last one ends."""
        if not self._uses_compiler:
            self._uses_compiler = True
            if "torch" in self._probe.tracers:
                self._probe.tracers["torch"].needs_rest = True
            self._stop_waiting()
            hooks.observe(self._torch.nn.Module, "eval", self._outside_graphs(self._validation_begins))
            hooks.observe(self._torch.optim.Optimizer, "zero_grad", self._outside_graphs(lambda *_: self._work()))

    def _validation_begins(self, *_: Any) -> None:
        if self._is_guess and self._steps.source == OPTIMIZER:
            self._steps.stop()
