import sys  # TEMPORARY

from . import hardware

sys.modules[__name__] = hardware
