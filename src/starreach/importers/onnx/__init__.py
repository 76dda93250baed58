"""The ONNX importer, which traces a file by partial evaluation and runs it in onnxruntime.

`model.py` has the `Model`. It reads the file (`file.py`, `functions.py`), parses it (`parsed.py`,
`parsed_file.py`), gives each input its role (`inputs.py`, `states.py`), traces it (`walker.py`,
with a handler in `operators/` for each operator) and runs it (`runtime.py`).
"""
