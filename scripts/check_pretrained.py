"""Runs ResNet-18 and a small BERT with their published weights, from Python and from ONNX, beside eager torch.

It needs torchvision, transformers and onnx, and downloads about 230 MB from the Hugging Face hub.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import zellige

RESNET = "timm/resnet18.a1_in1k"
BERT = "sentence-transformers/all-MiniLM-L6-v2"
BERT_AS_ONNX = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["Tiles exchange their halos.", "A sentence of another length is padded, and its padding is masked."]
# Of the greatest result.
TOLERANCE = 1e-4

Inputs = dict[str, torch.Tensor]


class States(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(BERT)

    def forward(self, words: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        return self.bert(input_ids=words, attention_mask=mask, token_type_ids=types).last_hidden_state


def resnet(folder: Path) -> tuple[torch.nn.Module, Inputs, Path]:
    model = torchvision.models.resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bicubic")
    torch.onnx.export(model, (images,), folder / "resnet.onnx", input_names=["images"], dynamo=False)
    return model, {"images": images}, folder / "resnet.onnx"


def bert(_: Path) -> tuple[torch.nn.Module, Inputs, Path]:
    tokens = transformers.AutoTokenizer.from_pretrained(BERT)(SENTENCES, padding=True, return_tensors="pt")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    return States().eval(), inputs, Path(hf_hub_download(BERT_AS_ONNX, "onnx/model.onnx"))


def from_onnx(binary: Path, model: Path, inputs: Inputs, folder: Path) -> torch.Tensor:
    given, results = folder / "inputs.npz", folder / "results.npz"
    np.savez(given, **{name: tensor.numpy() for name, tensor in inputs.items()})
    subprocess.run([binary, "run", model, given, "-o", results], check=True, stdout=subprocess.DEVNULL)
    return torch.from_numpy(next(iter(np.load(results).values())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the zellige command")
    binary = parser.parse_args().binary
    torch.manual_seed(0)
    errors = []
    for load in (resnet, bert):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model, inputs, exported = load(Path(folder))
            expected = model(*inputs.values())
            results = {
                "Python": zellige.inferenceModel(model)(*inputs.values()),
                "ONNX": from_onnx(binary, exported, inputs, Path(folder)),
            }
        for way, result in results.items():
            errors.append(float((result - expected).abs().max() / expected.abs().max()))
            print(f"{load.__name__} from {way}: off by {errors[-1]:.1e} of the greatest result", flush=True)
    return int(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main())
