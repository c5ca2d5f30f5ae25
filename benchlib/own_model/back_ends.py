"""The functions that recipes call. A recipe prints their source, so none may use benchlib."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def tensors_in(value: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in pytree.tree_leaves(value) if torch.is_tensor(leaf))


def call(model: Any, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


class Flat(torch.nn.Module):
    """The model, with nothing but a series of tensors going in and coming out."""

    def __init__(self, model: Any, example_inputs: Any) -> None:
        super().__init__()
        self.model, self.example_inputs = model, example_inputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        inputs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), self.example_inputs)
        return tensors_in(call(self.model, inputs))


def like_model(run_flat: Any, model: Any, example_inputs: Any) -> Callable[..., Any]:
    """Takes and returns what the model does. An output that is no tensor becomes None."""
    with torch.no_grad():
        leaves, structure = pytree.tree_flatten(call(model, example_inputs))
    is_tensor = [torch.is_tensor(leaf) for leaf in leaves]
    names = list(example_inputs) if isinstance(example_inputs, dict) else []

    def run(*args: Any, **keywords: Any) -> Any:
        results = iter(run_flat(*tensors_in([args, [keywords[name] for name in names]])))
        return pytree.tree_unflatten([next(results) if t else None for t in is_tensor], structure)

    return run


def export_to_onnx(model: Any, example_inputs: Any, file: str) -> None:
    """Later inputs may have another batch size, and token sequences another length."""
    tensors, auto = tensors_in(example_inputs), torch.export.Dim.AUTO
    free = [range(min(t.dim(), 1 if t.is_floating_point() else 2)) for t in tensors]
    torch.onnx.export(
        Flat(model, example_inputs).eval(),
        tensors,
        file,
        input_names=[f"input_{i}" for i in range(len(tensors))],
        dynamic_shapes=(tuple(dict.fromkeys(axes, auto) for axes in free),),
        dynamo=True,
        verbose=False,
    )


def quantize_onnx(file: str, quantized_file: str, signed: bool) -> None:
    """Signed weights are faster, but overflow on an x86 CPU that lacks VNNI."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(
        file,
        quantized_file,
        op_types_to_quantize=["MatMul", "Gemm"],
        per_channel=True,
        weight_type=QuantType.QInt8 if signed else QuantType.QUInt8,
        use_external_data_format=True,
    )


def load_onnx(file: str, example_inputs: Any, device: str) -> Callable[..., Any]:
    """Inputs of the example's shapes get a session that is specialised, and a little faster."""
    import onnx
    import onnxruntime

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
        on_gpu = ("CUDAExecutionProvider", {"device_id": torch.device(device).index or 0})
        providers = ["CPUExecutionProvider" if device == "cpu" else on_gpu]
        return onnxruntime.InferenceSession(file, options, providers=providers)

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        arrays = {name: tensors[i].numpy(force=True) for name, i in positions.items()}
        outputs = session([tensor.shape for tensor in tensors] == shapes).run(None, arrays)
        return [torch.from_numpy(array).to(device) for array in outputs]

    session(True)
    return run


def save_frozen(model: Any, example_inputs: Any, file: str) -> None:
    """Makes the weights constants, and folds each BatchNorm into the layer before it."""
    with torch.no_grad():
        flat = Flat(model, example_inputs).eval()
        traced = torch.jit.trace(flat, tensors_in(example_inputs), check_trace=False)
        torch.jit.save(torch.jit.freeze(traced), file)


def quantize_linear_layers(model: torch.nn.Module) -> None:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
    from torchao.utils import should_reduce_range

    narrow = should_reduce_range(next(model.parameters()).device)
    config = Int8DynamicActivationInt8WeightConfig(set_inductor_config=False, reduce_range=narrow)
    quantize_(model, config)


def capture_cuda_graph(model: Any, example_inputs: Any) -> Callable[..., Any]:
    """Later inputs must have the same shapes. Each call copies its inputs and its outputs."""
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
            captured.copy_(tensor)
        graph.replay()
        return [output.clone() for output in outputs]

    run.weights = flat  # type: ignore[attr-defined]  # the graph holds only their addresses
    return run
