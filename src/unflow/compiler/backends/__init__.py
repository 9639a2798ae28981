"""What can run a program's operations: NumPy, ONNX Runtime, LLVM and XLA."""
