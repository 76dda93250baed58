"""A script that runs a TFLite file once under each kernel set, in a process of its own.

LiteRT checks a flatbuffer's structure, but its kernels trust much of what the file says, and can
crash on a damaged one. So `runtime.py` sends each new file here first, on the standard input. The
last line of output is JSON: for each kernel set, LiteRT's error or "". This file imports nothing of
starreach, so that it starts quickly.
"""

import json
import math
import sys
from typing import Any

#: The name of each kernel set in LiteRT's `OpResolverType`. BUILTIN applies the XNNPACK delegate.
RESOLVERS = {
    "xnnpack": "BUILTIN",
    "optimised": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "reference": "BUILTIN_REF",
}
#: The values in all the tensors of a file together.
MAX_VALUES = 2**30
TOO_LARGE = f"its tensors are past the limit of {MAX_VALUES:,} values"
_MAX_MEMORY = 2**33


def interpreter(content: bytes, kernels: str) -> Any:
    """Build a one-thread interpreter, whose tensors are not yet allocated."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType[RESOLVERS[kernels]]
    return Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)


def _error(content: bytes, kernels: str) -> str:
    import numpy as np

    try:
        net = interpreter(content, kernels)
        shapes = (tensor["shape"].tolist() for tensor in net.get_tensor_details())
        if sum(abs(math.prod(shape)) for shape in shapes) > MAX_VALUES:
            return TOO_LARGE
        net.allocate_tensors()
        for port in net.get_input_details():
            net.set_tensor(port["index"], np.ones(port["shape"], port["dtype"]))
        net.invoke()
        for port in net.get_output_details():
            net.get_tensor(port["index"])
    except Exception as error:  # LiteRT's errors share no narrower base class.
        return str(error) or type(error).__name__
    return ""


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[1] < _MAX_MEMORY:
            resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    flatbuffer = sys.stdin.buffer.read()
    print("\n" + json.dumps({name: _error(flatbuffer, name) for name in RESOLVERS}))
