import ast
import subprocess
import sys

# Each layer and those that it may import. Data flows down this list.
ALLOWED = {
    "spec": set(),
    "store": {"spec"},
    "worker": {"spec"},
    "runner": {"spec", "store", "worker"},
    "sparse": {"spec", "worker"},
    "binary": {"spec", "worker", "backends"},
    "calibration": {"spec", "store", "worker", "runner"},
    "own_model": {"spec", "store", "worker", "runner", "models", "flops", "backends"},
    "analysis": {"spec", "store"},
    "report": {"spec", "store", "analysis"},
    "plots": {"spec", "analysis", "report"},
}


def test_imports_follow_the_flow_of_data(root):
    for layer, allowed in ALLOWED.items():
        files = [*root.glob(f"benchlib/{layer}/*.py"), *root.glob(f"benchlib/{layer}.py")]
        assert files
        for path in files:
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("benchlib"):
                    used = {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
                    assert used <= {layer, *allowed}, path


def test_measuring_needs_no_jupyter_pandas_or_plotting():
    banned = ["IPython", "papermill", "nbformat", "pandas", "matplotlib", "seaborn"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({banned}))\n"
        "import benchlib.worker.serve, benchlib.own_model, benchlib\n"
        "print(benchlib.compare(lambda: 1, lambda: 2, rounds=1, seconds=0.001).verdict)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "mismatch\n", done.stderr
