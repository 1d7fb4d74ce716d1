"""Operators that onnxruntime cannot run on a CPU, written in numpy from their documentation.

The modules here are found by listing. They share no code with the rules that they check.
"""
