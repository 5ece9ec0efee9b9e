"""A data format: each function in a folder of Python files is one document.

python train.py +experiment=tiny code.dir=examples data=text 'data.path=src/**/*.py' data.seq_len=128 \\
    data.reader._target_=python_functions.read_functions
"""

import ast
from collections.abc import Iterator
from typing import IO


def read_functions(file: IO[bytes], shortest: int = 3) -> Iterator[str]:
    """`shortest` is in lines."""
    for node in ast.walk(ast.parse(file.read())):
        if isinstance(node, ast.FunctionDef) and node.end_lineno - node.lineno + 1 >= shortest:
            yield ast.unparse(node)
