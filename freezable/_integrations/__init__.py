"""All that we know of other libraries, each in the files that have its name.

None of these imports its library. Each adds rows to the core's tables, and answers its `Question`s.
"""

from . import accelerate, bitsandbytes, deepspeed, other_libraries, peft, timm, torchao  # noqa: F401
from .lightning import trainer  # noqa: F401
from .transformers import cache, eval_mode, files, measure, order  # noqa: F401
