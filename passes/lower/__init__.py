"""Ways to spell an operator with others, by family. For one operator, rules are tried in the order imported here."""

import importlib

_FAMILIES = """retyping pad slicing shapes resize sampling activations arithmetic logic bits reductions normalization
attention linear pooling indexing scatter signal quantization recurrent control contrib function_bodies refusals"""

for _family in _FAMILIES.split():
    importlib.import_module(f".{_family}", __name__)
