"""What `import onnxruntime` finds under `python -m stepwell`."""

from stepwell import *  # noqa: F403

# The release whose interface this follows, since programs check for a recent one.
__version__ = "1.32.0"
