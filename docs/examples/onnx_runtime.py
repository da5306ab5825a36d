"""Is an ONNX export of a sentence encoder only rounding away from the PyTorch model?

It needs onnx and onnxruntime. With --bug, the export's second GELU is given a wrong constant.
"""

import sys

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

import precaudit

NAME = "sentence-transformers/all-MiniLM-L6-v2"
model = AutoModel.from_pretrained(NAME).eval()
batch = dict(AutoTokenizer.from_pretrained(NAME)(["Is it rounding, or is it a bug?"], return_tensors="pt"))
export = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

if "--bug" in sys.argv:
    node = next(
        node for node in export.graph.node if "layer.1/intermediate" in node.name and node.op_type == "Div"
    )
    export.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1.41, np.float32), "rough_root"))
    node.input[1] = "rough_root"

# Make each layer's result an output too, and note which module it stands for.
names = {"last_hidden_state": "last_hidden_state"}
for layer in range(5):
    value = f"/encoder/layer.{layer}/output/LayerNorm/Add_1_output_0"
    export.graph.output.append(onnx.helper.make_empty_tensor_value_info(value))
    names[value] = f"encoder.layer.{layer}"

session = onnxruntime.InferenceSession(export.SerializeToString(), providers=["CPUExecutionProvider"])
arrays = session.run(list(names), {name: tensor.numpy() for name, tensor in batch.items()})
print(precaudit.check_outputs(model, batch, dict(zip(names.values(), arrays, strict=True))))
