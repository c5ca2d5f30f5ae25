"""The functions that recipes call. A recipe prints their source, so none may use benchlib."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def tensors_in(value: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(value) if torch.is_tensor(leaf))


def call(model: Any, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


class Flat(torch.nn.Module):
    """Wraps a model so that it takes and returns only a flat sequence of tensors."""

    def __init__(self, model: Any, example_inputs: Any) -> None:
        super().__init__()
        self.model, self.example_inputs = model, example_inputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        inputs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), self.example_inputs)
        return tensors_in(call(self.model, inputs))


def arguments_of(signature: inspect.Signature, args: Any, keywords: Any) -> dict[str, Any]:
    """Return every value in a call's arguments by its path, whether positional or keyword."""
    bound = signature.bind(*args, **keywords)
    bound.apply_defaults()
    leaves = pytree.tree_flatten_with_path(dict(bound.arguments))[0]
    return {pytree.keystr(path): leaf for path, leaf in leaves}


def difference(expected: Any, actual: Any) -> float:
    """Return the largest relative error of any tensor, ignoring masked-out logits."""
    errors = [0.0]
    for old, new in zip(tensors_in(expected), actual, strict=True):
        if old.shape != new.shape:
            return float("inf")
        is_unmasked = (old.double() > -1e4) & old.isfinite()  # masks add -1e4 or less
        old, new = old[is_unmasked].double(), new[is_unmasked].double()
        if not torch.equal(old, new):
            error = (new - old).norm() / old.norm()
            errors.append(float(error.nan_to_num(nan=float("inf"))))
    return max(errors)


def like_model(run_flat: Any, model: Any, example_inputs: Any) -> Callable[..., Any]:
    """Wrap `run_flat` so that it takes and returns the same structures as the model.

    Outputs that are not tensors become None. Exporting freezes everything except the tensors'
    values, so changing another argument raises an error. The first call with new shapes is checked
    against the model, which may branch on them.
    """
    signature = inspect.signature(getattr(model, "forward", model))
    as_passed = ((), example_inputs) if isinstance(example_inputs, dict) else (example_inputs, {})
    frozen = arguments_of(signature, *as_passed)
    unused = [path for path, value in frozen.items() if torch.is_tensor(value)]
    paths = []  # of the tensors, in the order in which `run_flat` takes them
    for tensor in tensors_in(example_inputs):
        paths.append(next(path for path in unused if frozen[path] is tensor))
        unused.remove(paths[-1])
    with torch.no_grad():
        expected = call(model, example_inputs)
        tolerance = max(1e-3, 4 * difference(expected, run_flat(*tensors_in(example_inputs))))
    leaves, structure = pytree.tree_flatten(expected)
    is_tensor = [torch.is_tensor(leaf) for leaf in leaves]
    checked = {tuple((t.shape, t.dtype) for t in tensors_in(example_inputs))}

    def run(*args: Any, **keywords: Any) -> Any:
        given = arguments_of(signature, args, keywords)
        for path in given.keys() | frozen.keys():
            old, new = frozen.get(path), given.get(path)
            if path in paths:
                is_allowed = torch.is_tensor(new)
            elif torch.is_tensor(old) or torch.is_tensor(new):
                is_allowed = new is old
            else:
                is_allowed = new is old or new == old
            if not is_allowed:
                raise ValueError(
                    f"This recipe has frozen the argument {path}. "
                    "Run the recipe again, with the new value in example_inputs."
                )
        tensors = [given[path] for path in paths]
        results = run_flat(*tensors)
        shapes = tuple((t.shape, t.dtype) for t in tensors)
        if shapes not in checked:
            with torch.no_grad():
                if not difference(model(*args, **keywords), results) <= tolerance:
                    raise ValueError(
                        f"This recipe's output is wrong for {shapes}. "
                        "Run the recipe again, with example_inputs of these shapes."
                    )
            checked.add(shapes)
        found = iter(results)
        return pytree.tree_unflatten([next(found) if t else None for t in is_tensor], structure)

    run.__signature__ = signature  # type: ignore[attr-defined]
    return run


def export_to_onnx(model: Any, example_inputs: Any, file: str) -> None:
    """Export the model with a dynamic batch size and, for tokens, a dynamic sequence length."""
    tensors, auto = tensors_in(example_inputs), torch.export.Dim.AUTO
    dynamic_axes = []
    for tensor in tensors:
        axes = [0] if tensor.is_floating_point() else [0, 1]
        dynamic_axes.append({axis: auto for axis in axes if axis < tensor.dim()})
    torch.onnx.export(
        Flat(model, example_inputs).eval(),
        tensors,
        file,
        input_names=[f"input_{i}" for i in range(len(tensors))],
        dynamic_shapes=(tuple(dynamic_axes),),
        dynamo=True,
        verbose=False,
    )


def quantize_onnx(file: str, quantized_file: str, signed: bool) -> None:
    """Quantize to int8. Signed weights are faster, but overflow on x86 CPUs without VNNI."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(
        file,
        quantized_file,
        op_types_to_quantize=["MatMul", "Gemm"],
        per_channel=True,
        weight_type=QuantType.QInt8 if signed else QuantType.QUInt8,
        use_external_data_format=True,
    )


def gpu_session(file: str, options: Any, index: int) -> Any:
    """Create a session on the GPU that follows torch's TF32 setting and never uses the CPU."""
    import onnxruntime

    use_tf32 = torch.get_float32_matmul_precision() != "highest"
    provider = "CUDAExecutionProvider", {"device_id": index, "use_tf32": int(use_tf32)}
    session = onnxruntime.InferenceSession(file, options, providers=[provider])
    if provider[0] not in session.get_providers():
        raise RuntimeError("ONNX Runtime can't use this GPU, and would run on the CPU.")
    session.disable_fallback()
    return session


def run_in_place(
    session: Any, inputs: dict[str, torch.Tensor], device: torch.device, specs: dict[Any, Any]
) -> list[torch.Tensor]:
    """Run the session directly on torch's buffers, so that nothing is copied through the host.

    `specs` caches the outputs' shapes and dtypes. One ordinary run finds them for each input shape.
    """
    inputs = {name: tensor.contiguous() for name, tensor in inputs.items()}
    key = tuple(tensor.shape for tensor in inputs.values())
    if key not in specs:
        arrays = session.run(None, {name: t.numpy(force=True) for name, t in inputs.items()})
        specs[key] = [(array.shape, torch.from_numpy(array).dtype) for array in arrays]
    names = [output.name for output in session.get_outputs()]
    outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in specs[key]]
    binding = session.io_binding()
    for bind, pairs in (
        (binding.bind_input, inputs.items()),
        (binding.bind_output, zip(names, outputs, strict=True)),
    ):
        for name, tensor in pairs:
            dtype = torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype
            bind(
                name, device.type, device.index or 0, dtype, tuple(tensor.shape), tensor.data_ptr()
            )
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # ONNX Runtime has a stream of its own
    session.run_with_iobinding(binding)
    return outputs


def load_onnx(file: str, example_inputs: Any, device: str) -> Callable[..., Any]:
    """Load an ONNX file as a function. The example's shapes get a specialised, faster session."""
    import onnx
    import onnxruntime

    file = os.path.abspath(file)  # noqa: PTH100  (a session may open it much later)
    shapes = [tensor.shape for tensor in tensors_in(example_inputs)]
    inputs = onnx.load(file, load_external_data=False).graph.input
    positions = {given.name: int(given.name.split("_")[-1]) for given in inputs}

    @functools.cache
    def session(is_specialised: bool) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        for given in inputs if is_specialised else ():
            axes = given.type.tensor_type.shape.dim
            for axis, size in zip(axes, shapes[positions[given.name]], strict=True):
                if axis.dim_param:
                    options.add_free_dimension_override_by_name(axis.dim_param, size)
        if device == "cpu":
            return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        return gpu_session(file, options, torch.device(device).index or 0)

    specs: dict[Any, Any] = {}

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        named = {name: tensors[i] for name, i in positions.items()}
        chosen = session([tensor.shape for tensor in tensors] == shapes)
        if device != "cpu":
            return run_in_place(chosen, named, torch.device(device), specs)
        arrays = {name: tensor.numpy(force=True) for name, tensor in named.items()}
        return [torch.from_numpy(array) for array in chosen.run(None, arrays)]

    session(True)  # load it now, so that the first call does not wait
    return run


def save_frozen(model: Any, example_inputs: Any, file: str) -> None:
    """Trace and save the model, with constant weights and each BatchNorm folded away."""
    with torch.no_grad():
        flat = Flat(model, example_inputs).eval()
        traced = torch.jit.trace(flat, tensors_in(example_inputs), check_trace=False)
        torch.jit.save(torch.jit.freeze(traced), file)


def quantize_linear_layers(model: torch.nn.Module) -> None:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
    from torchao.utils import should_reduce_range

    reduced = should_reduce_range(next(model.parameters()).device)
    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False, reduce_range=reduced)
    quantize_(model, config)


def capture_cuda_graph(model: Any, example_inputs: Any) -> Callable[..., Any]:
    """Capture the model as a CUDA graph for these shapes. Each call copies inputs and outputs."""
    flat, graph = Flat(model, example_inputs), torch.cuda.CUDAGraph()
    inputs = [tensor.clone() for tensor in tensors_in(example_inputs)]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(3):  # libraries set themselves up in the first calls
                flat(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            outputs = flat(*inputs)

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        for captured, tensor in zip(inputs, tensors, strict=True):
            if tensor.shape != captured.shape:  # the copy would broadcast it
                raise ValueError(f"This CUDA graph takes {captured.shape}, not {tensor.shape}.")
            captured.copy_(tensor)
        graph.replay()
        return [output.clone() for output in outputs]

    # Keep the weights alive, because the graph holds only their addresses.
    run.weights = flat  # type: ignore[attr-defined]
    return run
