"""Whether a certain function of another library is among our callers.

This is a last resort, for a library that changes modes and offers no hook to say so.
"""

import sys
from types import FrameType


def running_frame(module: str, function: str) -> FrameType | None:
    """The innermost frame in which this thread is running the named function, or None.

    `module` is the name of the Python module that defines the function, or the end of that name.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function:
            defined_in = frame.f_globals.get("__name__", "")
            if defined_in.endswith(module):
                return frame
        frame = frame.f_back
    return None
