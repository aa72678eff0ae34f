"""Copies of a GGUF model with modified metadata or tensors, written by the gguf package."""

import gguf
import numpy as np

from quantlane.files import open_gguf


class EditedModel:
    """An editable GGUF file. `tensors` holds arrays, or (bytes, quantization type) pairs."""

    def __init__(self, path):
        with open_gguf(path) as file:
            self.metadata = dict(file.metadata)
            self.tensors = {name: file.read(name) for name in file.tensors}
        self.architecture = self.metadata["general.architecture"]

    def set(self, keys):
        """Set metadata keys under the architecture's prefix. A value of None removes the key."""
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return self

    def merge(self, merged_name, *component_names):
        """Concatenate `component_names` into `merged_name` in every layer that has all of them."""
        for layer_index in range(self.metadata[f"{self.architecture}.block_count"]):
            for suffix, axis in ("weight", -2), ("bias", -1):
                names = [f"blk.{layer_index}.{component}.{suffix}" for component in component_names]
                if all(name in self.tensors for name in names):
                    components = [self.tensors.pop(name) for name in names]
                    self.tensors[f"blk.{layer_index}.{merged_name}.{suffix}"] = np.concatenate(
                        components, axis
                    )
        return self

    def store_as(self, name, format):
        """Quantize the tensor `name` to `format`, and return its dequantized values."""
        tensor_type = gguf.GGMLQuantizationType[format]
        self.tensors[name] = gguf.quantize(self.tensors[name], tensor_type), tensor_type
        return gguf.dequantize(*self.tensors[name]).astype(np.float32)

    def write(self, path, **split_options):
        writer = gguf.GGUFWriter(path, self.metadata["general.architecture"], **split_options)
        for key, value in self.metadata.items():
            if key != "general.architecture" and value is not None:
                types = gguf.GGUFValueType
                value_type = types.UINT32 if type(value) is int else types.get_type(value)
                element_type = types.UINT64 if key.endswith("multipliers") else None
                writer.add_key_value(key, value, value_type, element_type)
        for name, tensor in self.tensors.items():
            data, tensor_type = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
