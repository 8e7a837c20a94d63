"""Whether `enable()` may put our attention into a graph that is being traced.

A product is routed as a graph runs, but attention as it is traced. So a graph with our op must be
used only while `enable()` is in force, and torch's graph only while it is not. Dynamo can promise
that, with a guard in memory and a tag on disk. Export and other tracers cannot, and get torch's op.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from . import _switch

PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)

_CACHE_TAG = "+torch_sgemm.attention.1"  # change it when the same call would give another graph
_SIZE_FROM_DATA = 1024  # a guess, for choosing between our kernels and torch's


def hint_of(size: torch.SymInt) -> int:
    hint = size.node.hint
    return _SIZE_FROM_DATA if hint is None else int(hint)


def judge(tensors: list[Tensor]) -> tuple[bool, bool]:
    """Whether a call may be taken, and whether it is to be counted if it is not."""
    translator = _dynamos_translator()
    is_first_pass = translator is not None and torch._dynamo.utils.get_current_node() is not None
    if not all(type(x) in PLAIN_TYPES for x in tensors):
        return False, translator is None or is_first_pass
    if translator is None:
        return False, False
    if is_first_pass:
        _tie_graph_to_switch(translator)
    return _is_tagged(translator.output), is_first_pass


def _dynamos_translator() -> Any:
    """None unless torch.compile is at work on this thread."""
    convert = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(convert.tls, "current_tx", None) if convert else None
    if translator is None or translator.output.export or torch.compiler.is_exporting():
        return None
    return translator


def _tie_graph_to_switch(translator: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    flag = AttrSource(translator.import_source(_switch.__name__), "takes_attention")
    install_guard(flag.make_guard(GuardBuilder.CONSTANT_MATCH))
    output = translator.output
    config: Any = torch.compiler.config
    if _switch.takes_attention and not _is_tagged(output):
        compile_graph = output.call_user_compiler

        def compile_with_tag(*arguments: Any, **keywords: Any) -> Any:
            with config.patch(cache_key_tag=config.cache_key_tag + _CACHE_TAG):
                return compile_graph(*arguments, **keywords)

        output.call_user_compiler = compile_with_tag


def _is_tagged(output: Any) -> bool:
    return "call_user_compiler" in vars(output)
