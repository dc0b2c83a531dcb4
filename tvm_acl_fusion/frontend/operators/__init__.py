"""One converter for each ONNX operator, grouped by kind. `frontend.table` lists them."""
