"""Sound robustness proofs for sequence and audio classifiers.

The public names are those of `__init__.pyi`. Each is imported when first used.
"""

import lazy_loader as _lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
