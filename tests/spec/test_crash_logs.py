"""What is kept of a crashed process's log."""

from benchlib.spec.failures import stack_with_source_lines


def test_a_deep_stack_keeps_its_innermost_frame_and_the_output_before_it():
    frames = [f'  File "/models/{"x" * 100}.py", line {n} in layer_{n}' for n in range(100)]
    output = ["early output"] * 5000 + ["last words"]
    log = "\n".join([*output, "Stack (most recent call first):", *frames])
    kept = stack_with_source_lines(log)
    assert "last words" in kept and "in layer_0\n" in kept and len(kept) < len(log) / 5
