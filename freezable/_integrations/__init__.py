"""All that we know of other libraries, each in the file or folder that has its name.

Importing these files imports none of those libraries. Each file registers its `EvalModePolicy`s,
fills the tables of our other folders, and plugs into their extension points. So each library can be
read by itself. `timm` and `deepspeed` are short examples to start with.
"""

from . import accelerate, bitsandbytes, deepspeed, other_libraries, timm, torchao  # noqa: F401
from .lightning import averaging, evaluation, trainer  # noqa: F401
from .peft import flags, saving  # noqa: F401
from .transformers import cache, eval_mode, files, layouts, measure, order, upcast  # noqa: F401
