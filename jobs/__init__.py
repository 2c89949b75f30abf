"""The quantization lanes, and the code that they share.

Each of these imports only from those after it: lanes, distill, quant, sketch, data, model, runtime, outputs, inputs,
formats and packages. The `launch` process loads only the last three and each lane's `lane.py`, none of which needs JAX.
"""
