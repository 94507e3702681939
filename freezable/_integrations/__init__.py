"""All that we know of other libraries, each in the files that have its name.

None of these imports its library. Each adds rows to the core's tables, and answers its `Question`s.
"""

from . import (  # noqa: F401
    _accelerate,
    _bitsandbytes,
    _deepspeed,
    _lightning,
    _peft,
    _rows,
    _timm,
    _torchao,
    _transformers,
    _transformers_cache,
    _transformers_files,
    _transformers_measure,
    _transformers_order,
)
