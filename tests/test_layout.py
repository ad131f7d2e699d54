import ast
from collections import defaultdict
from pathlib import Path

import fedweave as fw

SOURCE = Path(fw.__file__).parent


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(path.relative_to(SOURCE)))
    assert "Computation" in files
    assert not {name: paths for name, paths in files.items() if len(paths) > 1}
