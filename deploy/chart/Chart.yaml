apiVersion: v2
name: seamline
description: Compiles any ONNX model to TensorRT engines, leaves the rest to ONNX Runtime, and explains itself.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
