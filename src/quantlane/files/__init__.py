"""The GGUF reader, and model resolution on disk and on the Hugging Face Hub."""

from quantlane.files.header import TensorInfo
from quantlane.files.hub import locate
from quantlane.files.reader import GGUFFile, open_gguf

__all__ = ["GGUFFile", "TensorInfo", "locate", "open_gguf"]
