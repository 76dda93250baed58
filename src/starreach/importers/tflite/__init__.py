"""The importer of TFLite files, which LiteRT runs.

`trial.py` tries a file in another process, and `file.py` then reads it. `translation.py` writes a
float file as ONNX nodes, so that both formats share the code for each operator. `model.py` joins
that translation to LiteRT, which `runtime.py` calls.
"""
