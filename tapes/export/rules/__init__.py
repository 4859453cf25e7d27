"""Steps as ONNX nodes, a file for each family. Importing a file registers its rules."""
