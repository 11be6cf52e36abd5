"""What a Python frame shows its thread to be doing, by its module and its function's name."""

from __future__ import annotations

import re

from mpiprof.trace.stacks import BACKWARD, CHECKPOINT, COMPILE, EVALUATION, FORWARD, IMPORT, INPUT, OPTIMIZER, OWN

# Whatever is called from these belongs to them. Of the rest the innermost counts: an optimizer may call a closure.
_WHOLE = (OWN, CHECKPOINT, EVALUATION, COMPILE, IMPORT, INPUT)
_SAVING = r"(on_)?(maybe_)?(async_)?(save|write|dump|take)_?(\w+_)?(checkpoint|ckpt|model|weights|state|snapshot)s?"
# For `module:function`, with no underscores before the function's name.
_RULES = {
    OWN: r"_mpiprof_probe\..*",
    IMPORT: r"(?!__main__:|__mp_main__:).+:<module>",
    COMPILE: r"torch\._dynamo\.convert_frame:compile|torch\._inductor\.compile_fx:.*|jax\._src\.compiler:.*"
    r"|tensorflow\.python\.framework\.func_graph:func_graph_from_py_func",
    CHECKPOINT: r"(torch\.serialization|safetensors|torch\.distributed\.checkpoint|keras|tf_keras|orbax"
    rf"|tensorflow\.python\.(checkpoint|training|saved_model))[\w.]*:(async_)?save\w*|.*:({_SAVING}|on_save)"
    r"|(?!torch|deepspeed|megatron|jax).*:checkpoint",
    EVALUATION: r".*:(run_|do_)?(evaluate|evaluation|validate_?(model|epoch)?|validation|eval_(model|epoch|loop|step))"
    r"(_loop|_step)?|.*\.loops\.evaluation_loop:run",
    INPUT: r"torch\.utils\.data\.dataloader:(next__|iter__)|tensorflow\.python\.data\.ops\.iterator_ops:next__"
    r"|tensorflow\.python\.data\.ops\.\w+:generator_py_func",
    FORWARD: r"torch\.nn\.modules\.module:call_impl|.*:forward|.*\.layers?(\.layer|\.base_layer)?:call__",
    BACKWARD: r"torch\.autograd:(backward|grad)|tensorflow\.python\.eager\.backprop:gradient",
    OPTIMIZER: r"torch\.optim\..*|.*\.optimizers?\b.*:apply_gradients",
}
_PATTERNS = {phase: re.compile(rule) for phase, rule in _RULES.items()}
# Libraries check their arguments in functions of these names.
_NOT_EVALUATION = re.compile(r"(?!(transformers|lightning|pytorch_lightning|keras|tf_keras|ignite|timm)\b)")


def of_function(module: str, function: str, is_users: bool) -> str | None:
    name = f"{module}:{function.lstrip('_')}"
    phase = next((phase for phase, pattern in _PATTERNS.items() if pattern.fullmatch(name)), None)
    if phase == EVALUATION and not is_users and (_NOT_EVALUATION.match(module) or function.endswith("validate")):
        return None
    return phase


def of_stack(around: str | None, own: str | None) -> str | None:
    if around == BACKWARD and own == FORWARD:  # computed again, to save memory
        return around
    # A script that is imported, or a lazy import, does more than import.
    return around if (around in _WHOLE and around != IMPORT) or own is None else own
